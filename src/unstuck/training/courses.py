"""What `sft` does for each kind of model: its examples and its loss."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from random import Random
from typing import Any, ClassVar, Generic, TypeVar

import torch

from unstuck.agent.conversation import Conversation
from unstuck.agent.dialogues import DIALOGUES, Scene
from unstuck.agent.layouts import LAYOUTS
from unstuck.agent.prompter import Prompter
from unstuck.agent.settings import CAUSAL_DEFAULTS, AgentSettings
from unstuck.envs.base import Env, Task
from unstuck.errors import InputError
from unstuck.models.families import SCRATCH
from unstuck.models.linear import training_dtype
from unstuck.models.load import choose_device
from unstuck.models.model import Model
from unstuck.models.network import Network, Rows
from unstuck.models.scratch import new_model
from unstuck.models.tree import Branch, Tree
from unstuck.seeds import derive_seed
from unstuck.training.demonstrations import Demonstrations, Example
from unstuck.training.lessons import Lesson, Lessons
from unstuck.training.settings import SftSettings

Batch = TypeVar("Batch")
Measured = dict[str, float | None]

_SORTED_BATCHES = 6
_SURVEY = 10_000  # turns from which a new tokenizer and the reply's length are chosen


class Course(ABC, Generic[Batch]):
    protocols: ClassVar[tuple[str, ...]]
    causal: ClassVar[bool]
    model: Model

    def __init__(self, s: SftSettings, start: Model | None) -> None:
        self.s, self._start = s, start
        # A β that was tuned for the old weights says nothing about the new.
        self._taught = {key: value for key, value in (start.agent_defaults if start else {}).items() if key != "betas"}
        self.prompt: str = s.prompt or self._taught.get("prompt", "react" if start else "compact")

    @abstractmethod
    def batches(self, step: int, count: int) -> Iterator[Batch]: ...

    @abstractmethod
    def backward(self, batch: Batch) -> Measured:
        """Add the gradient of the batch's mean loss."""

    def _prepare(self, texts: Iterable[str], replies: Iterable[str]) -> AgentSettings:
        """Settle the model, and the agent settings that it is taught and will be saved with."""
        s, taught = self.s, self._taught
        self.model = model = self._start or new_model(
            texts, self.causal, s.width, s.layers, s.seed, choose_device(s.device)
        )
        if taught.get("prompt") != self.prompt:
            taught = {"prompt": self.prompt} | ({"turns": 30} if self.prompt == "compact" and not self.causal else {})
        longest = max(map(model.require_chat().encode, set(replies)), key=len)
        if s.reply_tokens:
            taught["reply_tokens"] = s.reply_tokens
        elif self.prompt == "compact" or model.network.traits.family == SCRATCH:
            taught["reply_tokens"] = max(len(longest) + 1, taught.get("reply_tokens", 0))
        model.agent_defaults = taught
        defaults: dict[str, Any] = CAUSAL_DEFAULTS if self.causal else {}
        settings = AgentSettings.of(defaults | taught)
        if len(longest) >= settings.reply_tokens:
            raise InputError(f"the reply {model.require_chat().decode(longest)!r} is too long; raise reply_tokens")
        return settings


class DiffusionCourse(Course[list[Example]]):
    """The loss is the masked-diffusion bound of the reply or of the goal, per token."""

    protocols, causal = ("agentboard", "native"), False

    def __init__(self, s: SftSettings, envs: Sequence[Env], tasks: Sequence[Task], start: Model | None) -> None:
        super().__init__(s, start)
        self.data, layout = Demonstrations(envs, tasks, s.slips, s.goal_share, s.decoys), LAYOUTS[self.prompt]
        survey = list(islice(self.data.moments(derive_seed(s.seed, "survey")), min(_SURVEY, s.steps * s.batch)))
        texts = ("".join(text for _, text in layout.pieces(m.situation)) + layout.write(m.advice) for m in survey)
        settings = self._prepare(texts, (layout.write(moment.advice) for moment in survey))
        self.prompter = Prompter(self.model, settings)

    def batches(self, step: int, count: int) -> Iterator[list[Example]]:
        size, rng = self.s.batch, Random(derive_seed(self.s.seed, "masks", step))
        moments = islice(self.data.moments(derive_seed(self.s.seed, "play", step)), count * size)
        examples = [self.data.example(moment, self.prompter, rng) for moment in moments]
        rng.shuffle(examples)
        # Batches of similar length waste little on padding. Sorting only a few at a time keeps each of them varied.
        for first in range(0, len(examples), _SORTED_BATCHES * size):
            window = sorted(examples[first : first + _SORTED_BATCHES * size], key=lambda example: len(example.ids))
            batches = [window[start : start + size] for start in range(0, len(window), size)]
            yield from rng.sample(batches, len(batches))

    def backward(self, batch: list[Example]) -> Measured:
        return masked_backward(self.model.network, batch, training_dtype(self.model.network.device))


class CausalCourse(Course[list[Branch]]):
    """The loss is the cross-entropy of replies and reflections, per token. An example is one episode's tree."""

    protocols, causal = ("r3l",), True

    def __init__(self, s: SftSettings, envs: Sequence[Env], tasks: Sequence[Task], start: Model | None) -> None:
        super().__init__(s, start)
        if start is None and self.prompt != "compact":
            raise InputError("a new causal model has no chat template; leave --prompt out")
        self.data, layout = Lessons(envs, tasks, s.slips), DIALOGUES[self.prompt]
        survey = list(islice(self.data.draw(derive_seed(s.seed, "survey")), min(_SURVEY // 10, s.steps * s.batch)))
        replies = (layout.write(reply) for lesson in survey for reply in lesson.advice)
        settings = self._prepare((text for lesson in survey for text in self._texts(lesson)), replies)
        self.conversation = Conversation(self.model, settings)

    def batches(self, step: int, count: int) -> Iterator[list[Branch]]:
        lessons = self.data.draw(derive_seed(self.s.seed, "play", step))
        for _ in range(count):
            batch = [
                branch for lesson in islice(lessons, self.s.batch) for branch in lesson.branches(self.conversation)
            ]
            if not batch:
                raise InputError("no turn of the expert's play fits the model's context; lower reply_tokens")
            yield batch

    def backward(self, batch: list[Branch]) -> Measured:
        network, count = self.model.network, sum(len(branch.reply) for branch in batch)
        tree = Tree(network, batch, training_dtype(network.device))
        return {"loss": -float(tree.backward(lambda _, own: -own.sum() / count).mean()), "tokens": tree.tokens}

    def _texts(self, lesson: Lesson) -> Iterator[str]:
        layout, base = DIALOGUES[self.prompt], lesson.base
        for situation, step, reply in zip(base.situations, base.steps, lesson.advice, strict=False):
            scene = Scene(situation.goal, 0, step.observation, situation.actions, base.situations[0].actions, ())
            yield f"{layout.message(scene)} >{layout.write(reply)}"
        if lesson.reflection:
            yield layout.request(base.closing(), [decision.action for decision in base.decisions], lesson.critique)
            yield lesson.review()
            yield layout.guidance(lesson.reflection.guidance(0))


def masked_backward(network: Network, batch: Sequence[Example], dtype: torch.dtype) -> Measured:
    """A pass's worth of examples at a time."""
    device = network.device
    losses = torch.zeros(len(batch), device=device)
    for part in network.batches([len(example.ids) for example in batch]):
        rows = Rows.of([batch[i].ids for i in part], device)
        row, column = torch.tensor([(r, c) for r, i in enumerate(part) for c in batch[i].masked], device=device).T
        targets = rows.ids[row, column]
        rows.ids[row, column] = network.traits.mask_id
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            log_probs = network.log_probs(network.hidden(rows)[row, network.predictor(column)], targets)
        loss = -torch.zeros(len(part), device=device).index_add(0, row, log_probs) / row.bincount()
        (loss.sum() / len(batch)).backward()
        losses[part] = loss.detach()
    of_goal = torch.tensor([example.of_goal for example in batch], device=device)
    kinds = {"loss": losses, "reply_loss": losses[~of_goal], "goal_loss": losses[of_goal]}
    measured: Measured = {name: float(values.mean()) if len(values) else None for name, values in kinds.items()}
    return measured | {"tokens": sum(len(example.ids) for example in batch)}
