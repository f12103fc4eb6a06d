"""Policy values with intervals from logged trajectories, in seconds and with nothing to tune."""

from importlib import import_module
from typing import TYPE_CHECKING

from tdformer.support.messages import Caveat, InputError

if TYPE_CHECKING:
    from tdformer.api.evaluator import Evaluator, load_evaluator
    from tdformer.api.functions import compare, evaluate, fit, fit_model, improve, tune
    from tdformer.api.model.backtest import Backtest
    from tdformer.api.model.paths import Paths
    from tdformer.api.model.world_model import WorldModel
    from tdformer.api.rows import episode_values, row_values
    from tdformer.control.agent.agent import Agent, load_agent
    from tdformer.control.improving.improvement import Improvement
    from tdformer.control.improving.policy import Policy, load_policy
    from tdformer.evaluation.infer.ranking import Difference
    from tdformer.evaluation.results.comparison import Comparison
    from tdformer.evaluation.results.result import Result, load_result
    from tdformer.logs.loading import Scan, load, scan
    from tdformer.logs.trajectories import Trajectories
    from tdformer.report.page import write_report

__all__ = [
    "Agent",
    "Backtest",
    "Caveat",
    "Comparison",
    "Difference",
    "Evaluator",
    "Improvement",
    "InputError",
    "Paths",
    "Policy",
    "Result",
    "Scan",
    "Trajectories",
    "WorldModel",
    "compare",
    "episode_values",
    "evaluate",
    "fit",
    "fit_model",
    "improve",
    "load",
    "load_agent",
    "load_evaluator",
    "load_policy",
    "load_result",
    "row_values",
    "scan",
    "tune",
    "write_report",
]
__version__ = "0.1.0"

# Imported on first use, so that `tdformer --help` does not wait for torch.
_HOMES = {
    "Agent": "control.agent.agent",
    "Backtest": "api.model.backtest",
    "Comparison": "evaluation.results.comparison",
    "Difference": "evaluation.infer.ranking",
    "Evaluator": "api.evaluator",
    "Improvement": "control.improving.improvement",
    "Paths": "api.model.paths",
    "Policy": "control.improving.policy",
    "Result": "evaluation.results.result",
    "Scan": "logs.loading",
    "Trajectories": "logs.trajectories",
    "WorldModel": "api.model.world_model",
    "compare": "api.functions",
    "episode_values": "api.rows",
    "evaluate": "api.functions",
    "fit": "api.functions",
    "fit_model": "api.functions",
    "improve": "api.functions",
    "load": "logs.loading",
    "load_agent": "control.agent.agent",
    "load_evaluator": "api.evaluator",
    "load_policy": "control.improving.policy",
    "load_result": "evaluation.results.result",
    "row_values": "api.rows",
    "scan": "logs.loading",
    "tune": "api.functions",
    "write_report": "report.page",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tdformer' has no attribute {name!r}")
        return getattr(import_module(f"tdformer.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
