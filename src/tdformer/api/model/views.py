"""The backtest that the report of a comparison shows."""

from typing import Any

from tdformer.api.evaluator import Evaluator
from tdformer.api.learned import restore_learning
from tdformer.api.model.backtest import Backtest, backtested
from tdformer.api.model.subject import Subject
from tdformer.evaluation.results.comparison import LOGGED, Comparison
from tdformer.logs.streaming.pieces import MemoryPieces
from tdformer.support.devices import CPU

_STEPS = 20


def backtest_behind(found: Comparison, log: Any, pieces: MemoryPieces) -> Backtest | None:
    """Backtest the model that valued the policies, if any did. Nothing is trained for it.

    Args:
        log: as the report was given it. It may be the fit itself.
        pieces: that log, as it was read for the comparison.
    """
    if not found._paths:
        return None
    if isinstance(log, Evaluator):
        evaluator = log
    elif found._learned:
        learning = restore_learning(*found._learned, CPU)
        evaluator = Evaluator(pieces, found.results[LOGGED]._settings(), None, learning)
    else:
        return None
    with evaluator._working():
        plain = evaluator._fit(with_actions=True, settings=evaluator._settings)
        fit = plain.clocked(on_policy=False)
        if not fit.process.has_model:
            fit = plain.for_memory().clocked(on_policy=False)
        steps = min(_STEPS, fit.process.material.typical_run // 2)
        if not (fit.process.has_model and steps):
            return None
        return backtested(Subject(fit, lambda: pieces), log=None, ahead=steps)
