"""`write_report`: one HTML page that holds all that it shows."""

import base64
import os
from dataclasses import replace
from typing import Any

import jinja2
import numpy as np

import tdformer
from tdformer.api.model.backtest import Backtest
from tdformer.api.model.paths import Paths
from tdformer.api.model.views import backtest_behind
from tdformer.api.rows import explanation_of, log_of, state_values
from tdformer.control.improving.improvement import Improvement
from tdformer.control.tuning.tuned import Tuned
from tdformer.evaluation.results.comparison import LOGGED, Comparison
from tdformer.evaluation.results.display import (
    further_warnings,
    judged_figure,
    judged_outcomes,
    next_step,
)
from tdformer.evaluation.results.result import Result
from tdformer.logs.streaming.pieces import MemoryPieces
from tdformer.report import charts
from tdformer.report.departures import departures
from tdformer.report.model import about_backtest, about_paths
from tdformer.report.tuning import search_chart
from tdformer.support.files import writable_file, write_atomically
from tdformer.support.messages import InputError, printable

_CHARTED_STATES, _SHUFFLED_CELLS = 4000, 40_000
_COLUMNS_SHOWN, _POLICIES_SHOWN, _OUTCOMES_SHOWN = 12, 6, 6
_PATHS_SHOWN, _FORECASTS_SHOWN, _COLUMNS_ON_THEIR_OWN = 6, 4, 24
_WORST_SHARE = 0.1


def write_report(
    answer: Result | Comparison | Improvement | Paths | Backtest,
    log: Any,
    path: str | os.PathLike[str],
) -> None:
    """Write a page on an answer. It shows parts of the log that this came from.

    Paths and backtests have those parts with them, so for them the `log` may be None.
    """
    if isinstance(answer, Paths | Backtest):
        writable_file(path, answer._inputs)
        _write("model_page.html", _about_a_model(answer), path)
        return
    tuned = answer if isinstance(answer, Tuned) else None
    if isinstance(answer, Improvement):
        answer = answer.comparison
    if not isinstance(answer, Result | Comparison):
        raise InputError(
            f"A {type(answer).__name__} has no report. Give a Result, a Comparison, an "
            "Improvement, Paths or a Backtest."
        )
    name = "" if isinstance(answer, Result) else answer.best or next(iter(answer.results))
    shown = answer if isinstance(answer, Result) else answer.results[name]
    pieces = log_of(shown, log)
    writable_file(path, shown._inputs + pieces.files)
    content = {
        "comparison": answer if isinstance(answer, Comparison) else None,
        "name": name,
        "result": shown,
        "logged": LOGGED,
        "paid": "cost" if shown.lower_is_better else "reward",
        "tuned": tuned,
        "search_chart": tuned and search_chart(tuned),
    }
    if shown.status != "failed":
        results = {"": answer} if isinstance(answer, Result) else _as_judged(answer)
        if isinstance(answer, Comparison):
            content |= _about_the_policies(answer) | _about_the_model(answer, log, pieces)
        elif answer._function:
            content |= _about_the_values(answer, pieces)
        content |= _beyond_the_mean({k: x for k, x in results.items() if x.interval})
        logged = results.get(LOGGED, shown)
        content |= {} if logged.status == "failed" else _about_the_fit(logged, pieces)
    _write("page.html", content, path)


def _write(template: str, content: dict[str, Any], path: str | os.PathLike[str]) -> None:
    page = _environment().get_template(template).render(content, version=tdformer.__version__)
    write_atomically(path, page.encode())


def _about_a_model(answer: Paths | Backtest) -> dict[str, Any]:
    if isinstance(answer, Backtest):
        return {"backtest": about_backtest(answer, _COLUMNS_ON_THEIR_OWN)}
    runs, steps = answer.left_range.shape
    return {
        "paths": about_paths(answer._contrast, _COLUMNS_ON_THEIR_OWN),
        "runs": runs,
        "steps": steps,
        "strayed": int(answer.left_range.any(axis=1).sum()),
        "ended": int((~answer.alive[:, -1]).sum()),
        "follows_a_log": answer._contrast.logged.steps[0] < 0,
    }


def _about_the_model(found: Comparison, log: Any, pieces: MemoryPieces) -> dict[str, Any]:
    """Show the paths of the best policy that has any. The logging policy has none of its own."""
    challenger = next((x for x in [found.best, *found.results] if x in found._paths), None)
    if challenger is None:
        return {}
    test = backtest_behind(found, log, pieces)
    return {
        "challenger": challenger,
        "paths": about_paths(found._paths[challenger], _PATHS_SHOWN),
        "backtest": test and about_backtest(test, _FORECASTS_SHOWN),
    }


def _as_judged(found: Comparison) -> dict[str, Result]:
    """Return the results, with the figures that the limits were set against as their outcomes."""
    return {
        name: replace(result, outcomes=judged_outcomes(found, name))
        for name, result in found.results.items()
    }


def _about_the_policies(found: Any) -> dict[str, Any]:
    steps, ranked = found._steps, dict.fromkeys([*found.shortlist, *found.results])
    names = [x for x in ranked if steps and x in steps.decisions and found.results[x].interval]
    each = ((x, departures(steps, x, found.results[x])) for x in names[:_POLICIES_SHOWN])
    outcomes = dict.fromkeys([*found._limits, *found.results[LOGGED].outcomes])
    shown = list(outcomes)[:_OUTCOMES_SHOWN]
    judged = _as_judged(found)
    return {
        "intervals_chart": charts.intervals(found.results),
        "departures": {name: own for name, own in each if own},
        "more_policies": len(names[_POLICIES_SHOWN:]),
        "trade_offs": {x: charts.trade_off(judged, x, found._limits.get(x)) for x in shown},
        "figures": {x: judged_figure(found, x) for x in found._limits},
        "next_step": next_step(found),
    }


def _beyond_the_mean(results: dict[str, Result]) -> dict[str, Any]:
    risks = {name: x._risk(_WORST_SHARE) for name, x in results.items()}
    drawn = {name: (risk, own) for name, (risk, own) in risks.items() if own and risk.interval}
    is_cost, doubts = any(x.lower_is_better for x in results.values()), dict[Any, list[str]]()
    for name, result in results.items():
        for subject, caveat in further_warnings(result, _WORST_SHARE):
            doubts.setdefault((subject if subject in result.outcomes else None, caveat), []).append(
                name
            )
    return {
        "valued": results,
        "risks": {name: risk for name, (risk, _) in risks.items()},
        "returns_chart": drawn and charts.returns(drawn, is_cost),
        "doubts": doubts,
    }


def _about_the_values(result: Result, pieces: MemoryPieces) -> dict[str, Any]:
    log, names, rng = pieces.whole(), pieces.schema.names, np.random.default_rng(0)
    states = log.states[rng.permutation(len(log))[:_CHARTED_STATES]]
    values, shares = state_values(result, states), _importance(result, states, rng)
    order = np.argsort(-shares, kind="stable")
    axes = {names[i]: log.schema.column(states, i) for i in order[:2]}

    starts = np.flatnonzero(log.step == 0)
    returns, stops = (
        np.add.reduceat(log.rewards * result.gamma**log.elapsed, starts),
        [*starts[1:], len(log)],
    )
    merits = result._sign * returns
    picked = {"best": int(merits.argmax()), "worst": int(merits.argmin())}
    curves = {
        k: state_values(result, log.states[starts[e] : stops[e]][:20_000])
        for k, e in picked.items()
    }
    return {
        "states_chart": charts.values_over_states(result, axes, values),
        "axes": list(axes),
        "episodes_chart": charts.along_episodes(result, curves),
        "episodes": {
            k: (pieces.origin.shown("episode", pieces.origin.episodes[starts[e]]), returns[e])
            for k, e in picked.items()
        },
        "importance": [(names[i], shares[i]) for i in order[:_COLUMNS_SHOWN]],
        "more_columns": max(len(order) - _COLUMNS_SHOWN, 0),
    }


def _about_the_fit(result: Result, pieces: MemoryPieces) -> dict[str, Any]:
    if not (found := explanation_of(result, pieces)):
        return {}
    log, origin = pieces.log, pieces.origin

    def described(amount: float, place: float, _: float) -> dict[str, Any]:
        row = int(place)
        return {
            "episode": origin.shown("episode", origin.episodes[row]),
            "step": origin.shown("step", origin.steps[row]),
            "reward": log.rewards[row],
            "ends": log.terminated[row],
            "amount": amount,
        }

    lines = ([described(*each) for each in line] for line in found.surprises.tolist())
    predicted, realised = found.returns.double().numpy()
    return {
        "fit_chart": charts.predicted_against_realised(result, predicted, realised),
        "surprises": [
            surprise | {"attended": [other for other in others if other["amount"] > 0]}
            for surprise, *others in lines
        ],
    }


def _importance(result: Result, states: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Each column's share of the squared change in values when the columns are shuffled in turn."""
    d = states.shape[1]
    states = states[: min(1000, max(_SHUFFLED_CELLS // d, 20))]
    values, changes = state_values(result, states), np.zeros(d)
    for block in np.array_split(np.arange(d), -(-d // 16)):
        shuffled = np.tile(states, (len(block), 1, 1))
        for copy, i in zip(shuffled, block, strict=True):
            copy[:, i] = rng.permutation(states[:, i])
        moved = state_values(result, shuffled.reshape(-1, d)).reshape(len(block), -1) - values
        changes[block] = np.mean(moved**2, axis=1)
    return changes / (changes.sum() or 1)


def _number(value: float, beside: tuple[float, float] | None = None) -> str:
    """With enough digits to tell the ends of an interval apart."""
    width = abs(beside[1] - beside[0]) if beside else 0
    digits = int(np.clip(np.log10(abs(value) / width) + 3, 3, 9)) if value and width else 4
    return (
        np.format_float_positional(value, digits, fractional=False, trim="-")
        if not value or 1e-4 <= abs(value) < 1e9
        else f"{value:.{digits}g}"
    )


def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tdformer", "report"),
        autoescape=True,
        trim_blocks=True,
        finalize=lambda x: x if hasattr(x, "__html__") else printable(x),
    )
    environment.filters["number"] = _number
    environment.filters["png"] = lambda x: f"data:image/png;base64,{base64.b64encode(x).decode()}"
    return environment
