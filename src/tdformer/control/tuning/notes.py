"""What a user should know of a search: what failed, and what kept it from going further."""

from tdformer.control.tuning.family import Setting, described
from tdformer.control.tuning.search import Search
from tdformer.settings.thresholds import NOTABLE
from tdformer.support.messages import option, quoted


def notes_on(search: Search, winner: Setting) -> list[str]:
    return _about_failures(search) + _about_coverage(search, winner) + _about_ends(search, winner)


def _about_failures(search: Search) -> list[str]:
    if not search.failures:
        return []
    first = search.failures[0]
    failed = len(search.failures)
    return [
        f"The controller failed at {failed} of {failed + len(search.trials)} settings, which were "
        f"passed over. At {described(first.setting)}: {first.reason}."
    ]


def _about_coverage(search: Search, winner: Setting) -> list[str]:
    """Name the best setting that was passed over only because the log does not cover it."""
    own = next(trial.value for trial in search.trials if trial.setting == winner)
    within_limits = [trial for trial in search.trials if not search.beyond_limits(trial)]
    best = max(within_limits, key=lambda trial: search.sign * trial.value, default=None)
    if best is None or search.sign * (best.value - own) <= NOTABLE * abs(own):
        return []
    opening = f"Some settings look better, such as {described(best.setting)}, but"
    if search.beyond_coverage(best):
        return [
            f"{opening} the log does not cover what they would do. To judge them, log with more "
            "dither, or with a setting nearer to them."
        ]
    if best.unseen_penalty > NOTABLE * abs(own):
        return [
            f"{opening} they lead where the log has not been, so it cannot show what that costs. "
            f"To judge them, give {option('reward')} or {option('cost')} as a formula."
        ]
    return []


def _about_ends(search: Search, winner: Setting) -> list[str]:
    return [
        f"{quoted(name)} is at the {'lower' if winner[name] == x.low else 'upper'} end of its "
        "range, so a wider range may hold a better setting."
        for name, x in search.ranges.items()
        if winner[name] in (x.low, x.high)
    ]
