"""`compare`: several policies on one log, with paired intervals on their differences."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from itertools import combinations
from typing import Any

from tdformer._messages import InputError, option
from tdformer.evaluation.answer import Answer, Starts
from tdformer.evaluation.census import Census
from tdformer.evaluation.display import results_table
from tdformer.evaluation.inputs import as_log, as_starts, never_ends
from tdformer.evaluation.interval import t_half_width
from tdformer.evaluation.offpolicy.asking import column_names
from tdformer.evaluation.offpolicy.evaluator import OffPolicy, check_policy
from tdformer.evaluation.onpolicy import OnPolicy
from tdformer.evaluation.result import Result
from tdformer.evaluation.segments import segments_of
from tdformer.evaluation.settings import Settings
from tdformer.evaluation.verdict import NO_TERMINATIONS, Verdict
from tdformer.logs.trajectories import Trajectories

LOGGED = "logged"


@dataclass(frozen=True)
class Difference:
    """`policy`'s value less `other`'s. `clear` if the interval leaves out 0 and both are "ok"."""

    policy: str
    other: str
    value: float
    interval: tuple[float, float]
    clear: bool


@dataclass(frozen=True, eq=False)
class Comparison:
    """The outcome of `compare`.

    Attributes:
        results: by name, from the highest value to the lowest, and then those that failed. The
            policy that made the log is called "logged".
        differences: of each pair that has values, with the higher one first.
        segments: the same for each segment of the start states.
    """

    results: dict[str, Result]
    differences: list[Difference]
    segments: dict[str, "Comparison"] = field(default_factory=dict)

    def difference(self, policy: str, other: str = LOGGED) -> Difference:
        for found in self.differences:
            if (found.policy, found.other) == (policy, other):
                return found
            if (found.other, found.policy) == (policy, other):
                low, high = found.interval
                return Difference(policy, other, -found.value, (-high, -low), found.clear)
        raise InputError(
            f"{policy!r} and {other!r} are not two policies with values. See `results`."
        )

    def _repr_html_(self) -> str:
        return results_table(self.results)

    def to_dict(self) -> dict[str, Any]:
        """The object that `tdformer compare --json` prints."""
        return {
            "ranking": list(self.results),
            "results": {name: result.to_dict() for name, result in self.results.items()},
            "differences": [asdict(d) | {"interval": list(d.interval)} for d in self.differences],
            "segments": {name: part.to_dict() for name, part in self.segments.items()},
        }


def compare(
    log: Any,
    gamma: float,
    policies: Mapping[str, Any],
    *,
    by: str | None = None,
    horizon: int | None = None,
    history: int = 1,
    confidence: float = 0.95,
    start_states: Any = None,
    seed: int = 0,
) -> Comparison:
    """Rank policies and the logging one. Each result is what `evaluate` would give.

    Args:
        policies: by name, each as for `evaluate`. Other arguments are as there too.
        by: a state column, or one that the log keeps. Episodes are split into segments by its
            value in their first row; by quartile if it is a number with over 12 values.
    """
    settings = Settings(
        gamma=gamma, horizon=horizon, history=history, confidence=confidence, seed=seed
    )
    if not isinstance(policies, Mapping) or not all(isinstance(name, str) for name in policies):
        raise InputError("Give the policies by name, as in {'new': policy}.")
    if LOGGED in policies:
        raise InputError(f"{LOGGED!r} names the policy that made the log. Give yours another name.")
    if by is not None and start_states is not None:
        raise InputError(
            f"{option('by')} splits the log's own starts. Leave out {option('start_states')}."
        )
    kept = [name for policy in policies.values() for name in column_names(policy) or ()]
    log = as_log(log, settings, kept, by)
    for name, policy in policies.items():
        try:
            check_policy(log, policy)
        except InputError as error:
            raise InputError(f"Policy {name!r}: {error}") from error
    parts = {} if by is None else segments_of(log, by)
    asked = [
        as_starts(start_states, log._schema),
        *(Starts(episodes=mask) for mask in parts.values()),
    ]

    if never_ends(log, settings):
        answers = {
            name: [Answer(Verdict([NO_TERMINATIONS]))] * len(asked) for name in (LOGGED, *policies)
        }
    else:
        answers = {LOGGED: list(map(OnPolicy(log, settings).answer, asked))}
        prepared = OffPolicy(log, settings) if policies else None
        for name, policy in policies.items():
            assert prepared is not None
            solved = prepared.solve(policy)
            answers[name] = [prepared.answer(solved, starts) for starts in asked]
    whole, *rest = (
        ranked({name: each[i] for name, each in answers.items()}, log, settings, starts)
        for i, starts in enumerate(asked)
    )
    return Comparison(whole.results, whole.differences, dict(zip(parts, rest, strict=True)))


def ranked(
    answers: dict[str, Answer], log: Trajectories, settings: Settings, starts: Starts
) -> Comparison:
    values = {name: a.verdict.value for name, a in answers.items() if a.verdict.value is not None}
    order = sorted(values, key=lambda name: -values[name])
    census = Census.of(log, settings, starts.episodes)
    results = {
        name: answers[name].result(census, settings, starts)
        for name in dict.fromkeys([*order, *answers])
    }
    differences = []
    for first, second in combinations(order, 2):
        gap = values[first] - values[second]
        half_width = _paired_half_width(answers[first], answers[second], settings.confidence)
        clear = gap > half_width and results[first].status == results[second].status == "ok"
        if math.isfinite(half_width):
            differences.append(
                Difference(first, second, gap, (gap - half_width, gap + half_width), clear)
            )
    return Comparison(results, differences)


def _paired_half_width(first: Answer, second: Answer, confidence: float) -> float:
    """Errors from the same episodes largely cancel. The rest of each interval does not."""
    errors, unpaired, widening = [], 0.0, 0.0
    for answer in (first, second):
        assert answer.spread is not None
        assert answer.verdict.value is not None
        errors.append(answer.spread.errors)
        unpaired += max(answer.spread.half_width**2 - t_half_width(errors[-1], confidence) ** 2, 0)
        widening += answer.verdict.widening + abs(answer.verdict.value - answer.spread.centre)
    return math.sqrt(t_half_width(errors[0] - errors[1], confidence) ** 2 + unpaired) + widening
