"""Gets LLM agents out of their own mistakes.

Names are imported on first use, so that `import unstuck` loads no torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from unstuck.garbage import no_collection

if TYPE_CHECKING:
    from unstuck.agent.agent import Agent as Agent
    from unstuck.analysis.diagnose import diagnose as diagnose
    from unstuck.analysis.report import report as report
    from unstuck.envs import make_env as make_env
    from unstuck.errors import DivergenceError as DivergenceError
    from unstuck.errors import InputError as InputError
    from unstuck.evaluation.evaluate import evaluate as evaluate
    from unstuck.evaluation.metrics import count_retries as count_retries
    from unstuck.models.load import load_model as load_model
    from unstuck.models.server import Server as Server
    from unstuck.training.advantages import advantages as advantages
    from unstuck.training.sft import sft as sft
    from unstuck.training.train import train as train

__version__ = "0.3.0"

_HOMES = {
    "Agent": "agent.agent",
    "DivergenceError": "errors",
    "InputError": "errors",
    "Server": "models.server",
    "advantages": "training.advantages",
    "count_retries": "evaluation.metrics",
    "diagnose": "analysis.diagnose",
    "evaluate": "evaluation.evaluate",
    "load_model": "models.load",
    "make_env": "envs",
    "report": "analysis.report",
    "sft": "training.sft",
    "train": "training.train",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'unstuck' has no attribute {name!r}")
    with no_collection():
        return getattr(import_module(f"unstuck.{_HOMES[name]}"), name)
