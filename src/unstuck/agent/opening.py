"""From what a user calls a model to the model itself, be it here or on a server."""

from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from unstuck.garbage import no_collection
from unstuck.models import locate
from unstuck.models.server import Server, is_url
from unstuck.settings import Machine, Serving

if TYPE_CHECKING:
    from unstuck.models.model import Model

ModelLike: TypeAlias = "str | Path | Model | Server"


def open_model(model: ModelLike, machine: Machine, serving: Serving) -> "Model | Server":
    if not isinstance(model, str | Path):
        return model
    if is_url(model):
        return Server(str(model), serving.served_model, concurrency=serving.concurrency, timeout=serving.timeout)
    folder = locate.locate(model)

    # torch takes seconds to import, so everything that can be refused without it has been.
    with no_collection():
        from unstuck.models.load import load_model

    return load_model(folder, dtype=machine.dtype, device=machine.device)


def version_of(model: "Model | Server") -> str:
    if isinstance(model, Server):
        return f"served {model.name}"
    return locate.version(model.folder) if model.folder else "unsaved"
