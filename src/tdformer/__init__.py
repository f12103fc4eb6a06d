"""Policy values with intervals from logged trajectories, in seconds and with no training."""

from importlib import import_module
from typing import TYPE_CHECKING

from tdformer._messages import Caveat, InputError

if TYPE_CHECKING:
    from tdformer.evaluation.estimator import evaluate
    from tdformer.evaluation.result import Result, load_result
    from tdformer.logs.loading import load
    from tdformer.logs.trajectories import Trajectories

__all__ = ["Caveat", "InputError", "Result", "Trajectories", "evaluate", "load", "load_result"]
__version__ = "0.1.0"

# Imported on first use, so that `tdformer --help` does not wait for torch.
_HOMES = {
    "Result": "evaluation.result",
    "Trajectories": "logs.trajectories",
    "evaluate": "evaluation.estimator",
    "load": "logs.loading",
    "load_result": "evaluation.result",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tdformer' has no attribute {name!r}")
        return getattr(import_module(f"tdformer.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
