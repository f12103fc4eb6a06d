"""Results as short tables: lines of text for a terminal, and HTML for notebooks.

Results and comparisons import this file to print themselves, so their types are `Any` here.
"""

import math
from collections.abc import Mapping
from html import escape
from typing import Any

from tdformer.support.messages import Caveat, printable, quoted


def result_lines(answer: Any, share: float | None = None) -> list[str]:
    """With a `share`, they have the risk in that worst share of episodes."""
    rows = {}
    digits = 4
    if answer.value is not None and answer.interval is not None:
        low, high = answer.interval
        digits = _digits(answer.value, high - low)
        rows["value"] = f"{answer.value:.{digits}g}  ({_meaning_of_value(answer)})"
        rows[_interval_title(answer)] = _ends(answer.interval, digits)
    rows["status"] = answer.status
    rows |= _about_the_estimators(answer, digits)
    if share is not None:
        rows[_worst(share)] = _risk(answer.risk(share))
    rows |= _about_the_log(answer, digits)
    for name, outcome in answer.outcomes.items():
        rows[f"outcome {printable(name)}"] = _outcome(outcome)
    return labelled(rows)


def _meaning_of_value(answer: Any) -> str:
    steps = f" over {answer.horizon:,} steps" if answer.horizon else ""
    starts = "the given" if answer._own_starts else "the log's"
    return f"expected {_noun(answer)}{steps} from {starts} start states, gamma {answer.gamma:g}"


def _about_the_estimators(answer: Any, digits: int) -> dict[str, str]:
    rows = {}
    if answer.coverage is not None:
        rows["coverage"] = f"{answer.coverage:.1%}  (of the policy's future, by the log)"
    if len(answer.estimates) > 1:
        for name, (value, interval) in answer.estimates.items():
            text = "no answer"
            if value is not None and interval is not None:
                text = f"{value:.{digits}g}  ({_ends(interval, digits)})"
            rows[f"by {name}"] = f"{text}, chosen" if name == answer.estimator else text
    if answer.effective_sample_size is not None:
        rows["effective size"] = f"{answer.effective_sample_size:,.0f}  (episodes, once weighted)"
    if answer.depth is not None:
        rows["method"] = f"{answer.method}, depth {answer.depth:,}"
    if answer.margin is not None:
        rows["margin"] = f"{answer.margin:.3g}  (of diagonality: if positive, it must converge)"
    return rows


def _about_the_log(answer: Any, digits: int) -> dict[str, str]:
    plain_mean = f"{answer.logged_return:.{digits}g}  (plain mean of the episodes)"
    rows = {f"logged {_noun(answer)}": plain_mean}
    if answer.held_out_r2 is not None:
        rows["held-out R2"] = f"{answer.held_out_r2:.2f}  (of returns, by state values)"
    rows["episodes"] = f"{answer.episodes:,}"
    rows["transitions"] = f"{answer.transitions:,}"
    return rows


def _noun(answer: Any) -> str:
    return "cost" if answer.lower_is_better else "return"


def _value_title(answer: Any) -> str:
    return "cost" if answer.lower_is_better else "value"


def _interval_title(answer: Any) -> str:
    return f"{100 * answer.confidence:g}% interval"


def _worst(share: float) -> str:
    return f"worst {100 * share:g}%"


def _outcome(outcome: Any) -> str:
    doubt = ", doubtful" if outcome.status == "doubtful" else ""
    return _figure(outcome.value, outcome.interval) + doubt


def _risk(risk: Any) -> str:
    if risk.interval is None:
        return "no answer"
    doubt = ", doubtful" if risk.warnings else ""
    return f"mean {_figure(risk.tail_mean, risk.interval)}, quantile {risk.quantile:.4g}{doubt}"


def _figure(value: float | None, interval: tuple[float, float] | None) -> str:
    if value is None or interval is None:
        return "no answer"
    digits = _digits(value, interval[1] - interval[0])
    return f"{value:.{digits}g} ({_ends(interval, digits)})"


def _ends(interval: tuple[float, float], digits: int) -> str:
    low, high = interval
    return f"{low:.{digits}g} to {high:.{digits}g}"


def _value_cells(answer: Any) -> list[str]:
    """Return a table's cells for the value and the interval. They are empty if it failed."""
    if answer.value is None or answer.interval is None:
        return ["", ""]
    return [f"{answer.value:.5g}", _ends(answer.interval, digits=5)]


def _digits(value: float, width: float) -> int:
    """Return enough significant digits to tell the ends of the interval apart."""
    if not (value and width):
        return 6
    return min(max(4, math.ceil(math.log10(abs(value) / width)) + 2), 8)


def comparison_lines(
    found: Any,
    title: str = "",
    truths: Mapping[str, str] = {},
    share: float | None = None,
    is_segment: bool = False,
) -> list[str]:
    """Return the ranking and the choice, and then each segment's."""
    lines = []
    if title:
        lines.append(f"{printable(title)} ({found.results['logged'].episodes:,} episodes)")
    lines += _ranking(found, truths) + _beyond_the_mean(found, share) + _choice(found)
    if advice := next_step(found, "in this segment" if is_segment else "in all"):
        lines += labelled({"more data": advice})

    for name, segment in found.segments.items():
        where = f"Where {_segment_title(found, name)}"
        lines += ["", *comparison_lines(segment, where, share=share, is_segment=True)]
    looked_for_segments = found._titles is not None
    if looked_for_segments and not found._titles:
        lines.append("No segment's gain differs beyond chance.")
    return lines


def _ranking(found: Any, truths: Mapping[str, str]) -> list[str]:
    logged = found.results["logged"]
    titles = ["policy", _value_title(logged), _interval_title(logged), "less logged", "status"]
    if truths:
        titles.append("simulated truth")
    rows = [titles]
    for name, answer in found.results.items():
        row = [printable(name), *_value_cells(answer), _less_logged(found, name), answer.status]
        if truths:
            row.append(truths[name])
        rows.append(row)
    return _aligned(rows)


def _less_logged(found: Any, policy: str) -> str:
    if not any({policy, "logged"} == {pair.policy, pair.other} for pair in found.differences):
        return ""
    difference = found.difference(policy)
    low, high = difference.interval
    clear = ", clear" if difference.clear else ""
    return f"{difference.value:+.4g} ({low:+.4g} to {high:+.4g}){clear}"


def _choice(found: Any) -> list[str]:
    """Return the lines that name the best policy, and those that are not ruled out."""
    if found.best is not None:
        best = found.best
        if found._doubts:
            best += f", but the log is in doubt ({', '.join(x.code for x in found._doubts)})"
    elif found._limits:
        best = "none is shown to keep within the limits"
    else:
        return []
    rows = {"best": best}
    if others := ", ".join(name for name in found.shortlist if name != found.best):
        rows["not ruled out"] = others
    return labelled(rows)


def _segment_title(found: Any, segment: Any) -> Any:
    return (found._titles or {}).get(segment, segment)


def _beyond_the_mean(found: Any, share: float | None) -> list[str]:
    """Return a table of any further outcomes, and of the risk if there is a `share`."""
    names = list(found.results["logged"].outcomes)
    titles = [outcome_title(found, name) for name in names]
    if found._limits:
        titles.append("limits")
    if share:
        titles.append(_worst(share))
    if not titles:
        return []

    rows = [["policy", *titles]]
    for policy, answer in found.results.items():
        row = [policy, *(_outcome(found._judged(policy, name)) for name in names)]
        if found._limits:
            row.append(found._by_limits(policy))
        if share:
            row.append(_risk(answer.risk(share)))
        rows.append(row)
    return ["", *_aligned([[printable(cell) for cell in row] for row in rows])]


def outcome_title(found: Any, outcome: str) -> str:
    """Return an outcome's name, with any limit and the figure that it was set against."""
    if outcome not in found._limits:
        return outcome
    return f"{outcome}, at most {found._limits[outcome]:g} ({judged_figure(found, outcome)})"


def judged_figure(found: Any, outcome: str) -> str:
    figure, horizon = found._figure_of(outcome)
    steps = f" in {horizon:,} steps" if horizon else ""
    discount = ", not discounted" if outcome in found._undiscounted else ""
    return f"{figure}{steps}{discount}"


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, cells)) for cells in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def next_step(found: Any, where: str = "in all") -> str | None:
    """Say in a sentence what would part the top two policies, if anything needs to."""
    if not (step := found._next_step()):
        return None
    return step["advice"] or (
        f"About {step['episodes']:,} episodes {where} would show the difference "
        f"between {quoted(step['policy'])} and {quoted(step['other'])} four times in five, if it "
        "is as large as estimated."
    )


def gain_lines(found: Any) -> list[str]:
    """Return the tables of a comparison of one policy with the logging one, with no choice."""
    return _ranking(found, truths={}) + _beyond_the_mean(found, share=None)


def judged_outcomes(found: Any, policy: str) -> dict[str, Any]:
    """Return a policy's outcomes as a comparison shows them: limited events are not discounted."""
    return {name: found._judged(policy, name) for name in found.results[policy].outcomes}


def further_warnings(
    answer: Any, share: float | None = None, outcomes: dict[str, Any] | None = None
) -> list[tuple[str, Any]]:
    """Return the warnings of its outcomes and its risk that it lacks, each with its subject.

    Any `outcomes` take the place of its own.
    """
    if answer.value is None:
        return []
    parts = dict(outcomes or answer.outcomes)
    if share:
        parts[_worst(share)] = answer.risk(share)
    known = {caveat.code for caveat in answer.warnings}
    return [
        (subject, caveat)
        for subject, part in parts.items()
        for caveat in part.warnings
        if caveat.code not in known
    ]


def result_warnings(answer: Any, share: float | None = None) -> list[str]:
    lines = [_warning(caveat) for caveat in answer.warnings]
    lines += [_warning(caveat, subject) for subject, caveat in further_warnings(answer, share)]
    return lines


def warning_lines(found: Any, share: float | None = None) -> list[str]:
    """Return a comparison's warnings. A segment repeats none of the whole's."""
    lines = []
    for policy, answer in found.results.items():
        lines += [_warning(caveat, policy) for caveat in answer.warnings]
        further = further_warnings(answer, share, judged_outcomes(found, policy))
        lines += [_warning(caveat, f"{policy}, {subject}") for subject, caveat in further]
    for name, segment in found.segments.items():
        for policy, answer in segment.results.items():
            known = {caveat.code for caveat in found.results[policy].warnings}
            subject = f"{policy}, where {_segment_title(found, name)}"
            lines += [_warning(x, subject) for x in answer.warnings if x.code not in known]
    return lines


def _warning(caveat: Caveat, subject: str | None = None) -> str:
    about = "" if subject is None else f"{subject}: "
    return printable(f"warning [{caveat.code}]: {about}{caveat.message}")


def labelled(rows: Mapping[str, object]) -> list[str]:
    return [f"{label:<16} {printable(text)}" for label, text in rows.items()]


def results_table(results: Mapping[str, Any], footnote: str = "") -> str:
    """Return results as an HTML table, with a list of their warnings."""
    first = next(iter(results.values()))
    titles = ["", _value_title(first), _interval_title(first), "status", "episodes"]
    rows = [_row("th", titles + list(first.outcomes))]
    notes = [footnote] if footnote else []
    for name, result in results.items():
        cells = [name, *_value_cells(result), result.status, f"{result.episodes:,}"]
        cells += [_outcome(outcome) for outcome in result.outcomes.values()]
        rows.append(_row("td", cells))
        notes += [f"{name}: {caveat}" for caveat in result.warnings]
        notes += [f"{name}, {subject}: {caveat}" for subject, caveat in further_warnings(result)]
    items = "".join(f"<li>{_text(note)}</li>" for note in notes)
    # The classes keep notebooks from reading a user's dollar signs as mathematics.
    body = f"<table>{''.join(rows)}</table><ul>{items}</ul>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _row(tag: str, cells: list[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in cells) + "</tr>"


def _text(text: str) -> str:
    return escape(printable(text))
