"""Settings are flat, typed and closed: the same names serve as keywords, as flags and as keys of a TOML file."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, StringConstraints, ValidationError

from unstuck.errors import InputError, unknown


def _split_commas(value: Any) -> Any:
    items = value if isinstance(value, list | tuple) else [value]
    parts = [part for item in items for part in (item.split(",") if isinstance(item, str) else [item])]
    return [part.strip() if isinstance(part, str) else part for part in parts if part != ""]


Commas = BeforeValidator(_split_commas)
"""A list may also be written as `a,b,c`."""

Word = Annotated[str, StringConstraints(strip_whitespace=True, to_lower=True)]
"""One of our own names, in any letter case."""

Count = Annotated[int, Field(ge=1)]
Name = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)

    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        for key in values:
            if key not in cls.model_fields:
                raise unknown("setting", key, cls.model_fields)
        try:
            return cls(**values)
        except ValidationError as error:
            raise InputError(describe(error)) from None

    def given(self, part: type["Settings"]) -> dict[str, Any]:
        """The values of `part`'s settings that the user chose."""
        return self.model_dump(include=set(part.model_fields), exclude_unset=True)


def describe(error: ValidationError) -> str:
    fault = error.errors()[0]
    return f"bad value {fault['input']!r} for {fault['loc'][0]}: {fault['msg'].lower()}"


class Machine(Settings):
    dtype: Word = "auto"
    """float32 or bfloat16. By default, large models use bfloat16 where it is fast."""
    device: Word = "auto"
    """cpu, cuda, cuda:N or mps. By default, the best one present."""


class Serving(Settings):
    served_model: str | None = None
    """The model's name on the server, where --model is an address and the server has several."""
    concurrency: Annotated[int, Field(ge=1, le=1000)] = 16
    """Requests to the server at once."""
    timeout: Annotated[float, Field(gt=0)] = 300
    """Seconds that a request may take before it is sent again."""


class Launched(Settings):
    """What any long command takes. None of it changes the result."""

    workers: Annotated[int, Field(ge=1, le=65536)] | None = None
    """Run in this many processes, through Ray Train. Leave it out under torchrun."""
    ray: str | None = None
    """The address of the Ray cluster for those workers. By default one is started on this machine."""
    track: (
        Annotated[Literal["tensorboard", "wandb", "trackio"], BeforeValidator(lambda name: str(name).lower())] | None
    ) = None
    """Also send the run's figures there."""


class World(Settings):
    env: Annotated[str, AfterValidator(lambda name: name.strip() if ":" in name else name.strip().lower())] = (
        "household"
    )
    """household, alfworld, scienceworld, babyai, jericho, webshop, math, countdown, or module:factory for your own."""
    data: Path | None = None
    """The environment's data: a folder or a file. For math and countdown, also a data set on the hub."""
    split: str | None = None
    """A task set, or a part such as train[300:]. By default the test split, and for training the training split."""
    question_column: str | None = None
    """The task file's column of questions, or of Countdown's numbers, if it has an unusual name."""
    answer_column: str | None = None
    """Its column of answers, or of Countdown's targets."""
