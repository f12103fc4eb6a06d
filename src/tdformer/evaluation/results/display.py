"""Results as short tables: lines of text for a terminal, and HTML for notebooks."""

import math
from collections.abc import Mapping
from html import escape
from typing import Any

from tdformer.support.messages import printable, quoted


def result_lines(answer: Any, share: float | None = None) -> list[str]:
    """With a `share`, they have the risk in that worst share of episodes."""
    rows = {}
    digits = 4
    if answer.value is not None and answer.interval is not None:
        low, high = answer.interval
        digits = _digits(answer.value, high - low)
        steps = f" over {answer.horizon:,} steps" if answer.horizon else ""
        starts = "the given" if answer._own_starts else "the log's"
        rows["value"] = (
            f"{answer.value:.{digits}g}  (expected {_noun(answer)}{steps} from {starts} start "
            f"states, gamma {answer.gamma:g})"
        )
        rows[f"{100 * answer.confidence:g}% interval"] = f"{low:.{digits}g} to {high:.{digits}g}"
    rows["status"] = answer.status
    if answer.coverage is not None:
        rows["coverage"] = f"{answer.coverage:.1%}  (of the policy's future, by the log)"
    for name, (value, interval) in answer.estimates.items() if len(answer.estimates) > 1 else ():
        said = "no answer"
        if value is not None and interval is not None:
            said = f"{value:.{digits}g}  ({interval[0]:.{digits}g} to {interval[1]:.{digits}g})"
        rows[f"by {name}"] = said + ", chosen" * (name == answer.estimator)
    if answer.effective_sample_size is not None:
        rows["effective size"] = f"{answer.effective_sample_size:,.0f}  (episodes, once weighted)"
    if answer.depth is not None:
        rows["method"] = f"{answer.method}, depth {answer.depth:,}"
    if answer.margin is not None:
        rows["margin"] = f"{answer.margin:.3g}  (of diagonality: if positive, it must converge)"
    if share is not None:
        rows[_worst(share)] = _risk(answer.risk(share))
    rows[f"logged {_noun(answer)}"] = (
        f"{answer.logged_return:.{digits}g}  (plain mean of the episodes)"
    )
    if answer.held_out_r2 is not None:
        rows["held-out R2"] = f"{answer.held_out_r2:.2f}  (of returns, by state values)"
    rows["episodes"] = f"{answer.episodes:,}"
    rows["transitions"] = f"{answer.transitions:,}"
    outcomes = {f"outcome {printable(name)}": _outcome(x) for name, x in answer.outcomes.items()}
    return labelled(rows | outcomes)


def _noun(answer: Any) -> str:
    return "cost" if answer.lower_is_better else "return"


def _worst(share: float) -> str:
    return f"worst {100 * share:g}%"


def _outcome(outcome: Any) -> str:
    doubt = ", doubtful" if outcome.status == "doubtful" else ""
    return _figure(outcome.value, outcome.interval) + doubt


def _risk(risk: Any) -> str:
    if risk.interval is None:
        return _figure(None, None)
    said = f"mean {_figure(risk.tail_mean, risk.interval)}, quantile {risk.quantile:.4g}"
    return said + ", doubtful" * bool(risk.warnings)


def _figure(value: float | None, interval: tuple[float, float] | None) -> str:
    if value is None or interval is None:
        return "no answer"
    digits = _digits(value, interval[1] - interval[0])
    return "{:.{n}g} ({:.{n}g} to {:.{n}g})".format(value, *interval, n=digits)


def _digits(value: float, width: float) -> int:
    """Enough significant digits to tell the ends of the interval apart."""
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
    """The ranking and the choice, and then each segment's."""
    logged = found.results["logged"]
    rows = [
        [
            "policy",
            "cost" if logged.lower_is_better else "value",
            f"{100 * logged.confidence:g}% interval",
            "less logged",
            "status",
        ]
    ]
    rows[0] += ["simulated truth"] * bool(truths)
    for name, answer in found.results.items():
        row = [printable(name), "", "", "", answer.status, *([truths[name]] if truths else [])]
        if answer.value is not None:
            row[1:3] = f"{answer.value:.5g}", "{:.5g} to {:.5g}".format(*answer.interval)
        if any({name, "logged"} == {each.policy, each.other} for each in found.differences):
            gap = found.difference(name)
            row[3] = "{:+.4g} ({:+.4g} to {:+.4g})".format(gap.value, *gap.interval)
            row[3] += ", clear" * gap.clear
        rows.append(row)
    lines = [f"{printable(title)} ({logged.episodes:,} episodes)"] if title else []
    lines += _aligned(rows) + _beyond_the_mean(found, share)
    if found.best is not None or found._limits:
        rest = ", ".join(name for name in found.shortlist if name != found.best)
        best = "none is shown to keep within the limits" if found.best is None else found.best
        if found.best is not None and found._doubts:
            best += f", but the log is in doubt ({', '.join(x.code for x in found._doubts)})"
        lines += labelled({"best": best} | ({"not ruled out": rest} if rest else {}))
    if said := next_step(found, "in this segment" if is_segment else "in all"):
        lines += labelled({"more data": said})
    for name, part in found.segments.items():
        where = f"Where {(found._titles or {}).get(name, name)}"
        lines += ["", *comparison_lines(part, where, share=share, is_segment=True)]
    return lines + ["No segment's gain differs beyond chance."] * (found._titles == {})


def _beyond_the_mean(found: Any, share: float | None) -> list[str]:
    """Return a table of any further outcomes, and of the risk if there is a `share`."""
    names = list(found.results["logged"].outcomes)
    titles = ["policy", *(outcome_title(found, name) for name in names)]
    if found._limits:
        titles.append("limits")
    if share:
        titles.append(_worst(share))
    rows = [titles]
    for policy, answer in found.results.items():
        row = [policy, *(_outcome(found._judged(policy, name)) for name in names)]
        if found._limits:
            row.append(found._by_limits(policy))
        if share:
            row.append(_risk(answer.risk(share)))
        rows.append(row)
    return ["", *_aligned([list(map(printable, x)) for x in rows])] if titles[1:] else []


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


def improvement_lines(found: Any) -> list[str]:
    title = f"Made by {found._method}, and valued on episodes that did not train it"
    table = comparison_lines(found.comparison, title)[:4] + _beyond_the_mean(found.comparison, None)
    return [*repr(found.policy).split("\n"), "", *table, verdict_on(found)]


def verdict_on(improvement: Any) -> str:
    if improvement.better:
        return "The new policy is better."
    return "The log shows no clear gain, so do not deploy the new policy."


def judged_outcomes(found: Any, policy: str) -> dict[str, Any]:
    """Return a policy's outcomes as a comparison shows them: limited events are not discounted."""
    return {name: found._judged(policy, name) for name in found.results[policy].outcomes}


def further_warnings(
    answer: Any, share: float | None = None, outcomes: dict[str, Any] | None = None
) -> list[tuple[str, Any]]:
    """Return the warnings of its outcomes and its risk that it lacks, each with its subject.

    Any `outcomes` take the place of its own.
    """
    parts = (outcomes or answer.outcomes) | ({_worst(share): answer.risk(share)} if share else {})
    known = [x.code for x in answer.warnings]
    found = [
        (name, x) for name, part in parts.items() for x in part.warnings if x.code not in known
    ]
    return found if answer.value is not None else []


def result_warnings(answer: Any, share: float | None = None) -> list[str]:
    lines = [f"warning [{x.code}]: {x.message}" for x in answer.warnings]
    lines += [f"warning [{x.code}]: {k}: {x.message}" for k, x in further_warnings(answer, share)]
    return list(map(printable, lines))


def warning_lines(found: Any, share: float | None = None) -> list[str]:
    """Of a comparison. A segment repeats none of the whole's."""
    lines = []
    for segment, part in (("", found), *found.segments.items()):
        for name, answer in part.results.items():
            known = [] if part is found else [c.code for c in found.results[name].warnings]
            where = (
                name
                if part is found
                else f"{name}, where {(found._titles or {}).get(segment, segment)}"
            )
            own = (caveat for caveat in answer.warnings if caveat.code not in known)
            lines += [f"warning [{x.code}]: {where}: {x.message}" for x in own]
            if part is found:
                further = further_warnings(answer, share, judged_outcomes(found, name))
                lines += [f"warning [{x.code}]: {where}, {k}: {x.message}" for k, x in further]
    return list(map(printable, lines))


def labelled(rows: Mapping[str, object]) -> list[str]:
    return [f"{label:<16} {printable(text)}" for label, text in rows.items()]


def results_table(results: Mapping[str, Any], footnote: str = "") -> str:
    first = next(iter(results.values()))
    noun = "cost" if first.lower_is_better else "value"
    titles = ("", noun, f"{100 * first.confidence:g}% interval", "status", "episodes")
    rows = [_row("th", *titles, *first.outcomes)]
    notes = [footnote] if footnote else []
    for name, result in results.items():
        value = "" if result.value is None else f"{result.value:.5g}"
        interval = "" if result.interval is None else "{:.5g} to {:.5g}".format(*result.interval)
        cells = result.status, f"{result.episodes:,}", *map(_outcome, result.outcomes.values())
        rows.append(_row("td", name, value, interval, *cells))
        notes += [f"{name}: {caveat}" for caveat in result.warnings]
        notes += [f"{name}, {subject}: {caveat}" for subject, caveat in further_warnings(result)]
    items = "".join(f"<li>{_text(note)}</li>" for note in notes)
    # The classes keep notebooks from reading a user's dollar signs as mathematics.
    body = f"<table>{''.join(rows)}</table><ul>{items}</ul>"
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'


def _row(tag: str, *cells: str) -> str:
    return "<tr>" + "".join(f"<{tag}>{_text(cell)}</{tag}>" for cell in cells) + "</tr>"


def _text(text: str) -> str:
    return escape(printable(text))
