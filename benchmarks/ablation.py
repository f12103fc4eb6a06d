"""Each answer again without one allowance. Inference reads only scores, so nothing is refitted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any
from unittest import mock

import numpy as np

from benchmarks.cache import Arrays


def _without_bias(source: str, score: Any) -> Any:
    return replace(score, bias={k: x for k, x in score.bias.items() if source not in k})


def _without_backtest(score: Any) -> Any:
    return replace(score, checks={k: x for k, x in score.checks.items() if k != "backtest_failed"})


def _without_correction(score: Any) -> Any:
    """The model's value is then that of its rollouts, with the same spread around it."""
    if score.uncorrected is None:
        return score
    return replace(score, terms=score.terms.at(score.uncorrected), exact=None)


ALLOWANCES: dict[str, Callable[[Any], Any]] = {
    **{
        source: partial(_without_bias, source)
        for source in ("'s weights", "members", "averaging", "decay", "rare pairs", "empty cells")
    },
    "lean": partial(replace, lean=0.0),
    "unseen": partial(replace, unseen=(0.0, 0.0)),
    "checks": partial(replace, checks={}),
    "backtest": _without_backtest,
    "correction": _without_correction,
}


@contextmanager
def ablated() -> Iterator[Arrays]:
    """It yields arrays that are filled on leaving, with a row for each answer that was made.

    Their columns are the `ALLOWANCES`. A failed answer's interval is NaN.
    """
    from tdformer.evaluation.infer.choice import conclude
    from tdformer.evaluation.results import comparison, result

    spy, found = mock.Mock(wraps=conclude), Arrays()
    with mock.patch.object(comparison, "conclude", spy), mock.patch.object(result, "conclude", spy):
        yield found
    verdicts = [
        [conclude(list(map(without, scores)), *rest).verdict for without in ALLOWANCES.values()]
        for (scores, *rest), _ in spy.call_args_list
    ]
    found["ablated"] = np.array([[x.interval or (np.nan,) * 2 for x in row] for row in verdicts])
    found["ablated ok"] = np.array([[not x.caveats for x in row] for row in verdicts])
