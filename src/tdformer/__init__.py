"""Policy values with intervals from logged trajectories, in seconds and with nothing to tune."""

from importlib import import_module
from typing import TYPE_CHECKING

from tdformer._messages import Caveat, InputError

if TYPE_CHECKING:
    from tdformer.agent.agent import Agent, load_agent
    from tdformer.evaluation.api.comparison import Comparison
    from tdformer.evaluation.api.evaluator import Evaluator, load_evaluator
    from tdformer.evaluation.api.functions import compare, evaluate, fit, improve
    from tdformer.evaluation.api.improvement import Improvement
    from tdformer.evaluation.api.policy import Policy, load_policy
    from tdformer.evaluation.api.result import Result, load_result
    from tdformer.evaluation.api.rows import episode_values, row_values
    from tdformer.evaluation.infer.ranking import Difference
    from tdformer.logs.loading import Scan, load, scan
    from tdformer.logs.trajectories import Trajectories
    from tdformer.report.page import write_report

__all__ = [
    "Agent",
    "Caveat",
    "Comparison",
    "Difference",
    "Evaluator",
    "Improvement",
    "InputError",
    "Policy",
    "Result",
    "Scan",
    "Trajectories",
    "compare",
    "episode_values",
    "evaluate",
    "fit",
    "improve",
    "load",
    "load_agent",
    "load_evaluator",
    "load_policy",
    "load_result",
    "row_values",
    "scan",
    "write_report",
]
__version__ = "0.1.0"

# Imported on first use, so that `tdformer --help` does not wait for torch.
_HOMES = {
    "Agent": "agent.agent",
    "Comparison": "evaluation.api.comparison",
    "Difference": "evaluation.infer.ranking",
    "Evaluator": "evaluation.api.evaluator",
    "Improvement": "evaluation.api.improvement",
    "Policy": "evaluation.api.policy",
    "Result": "evaluation.api.result",
    "Scan": "logs.loading",
    "Trajectories": "logs.trajectories",
    "compare": "evaluation.api.functions",
    "episode_values": "evaluation.api.rows",
    "evaluate": "evaluation.api.functions",
    "fit": "evaluation.api.functions",
    "improve": "evaluation.api.functions",
    "load": "logs.loading",
    "load_agent": "agent.agent",
    "load_evaluator": "evaluation.api.evaluator",
    "load_policy": "evaluation.api.policy",
    "load_result": "evaluation.api.result",
    "row_values": "evaluation.api.rows",
    "scan": "logs.loading",
    "write_report": "report.page",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'tdformer' has no attribute {name!r}")
        return getattr(import_module(f"tdformer.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
