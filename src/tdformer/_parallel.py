"""Independent jobs on the machine's cores."""

from collections.abc import Callable, Sequence
from pickle import PicklingError
from typing import TypeVar

import joblib

from tdformer._checks import require_whole
from tdformer._messages import InputError, option
from tdformer._progress import progress_bar

_Job = TypeVar("_Job")
_Done = TypeVar("_Done")


def in_parallel(
    title: str,
    work: Callable[[_Job], _Done],
    jobs: Sequence[_Job],
    workers: int | None = None,
    progress: bool = False,
) -> list[_Done]:
    """In the order of the jobs. With one worker or one job, no process is started."""
    workers = joblib.cpu_count() if workers is None else workers
    require_whole(option("workers"), workers)
    pool = joblib.Parallel(max(1, min(workers, len(jobs))), return_as="generator")
    done = []
    with progress_bar(title, len(jobs), progress) as advance:
        try:
            for outcome in pool(joblib.delayed(work)(job) for job in jobs):
                done.append(outcome)
                advance(1)
        except PicklingError as error:
            raise InputError(
                "The task or the policy cannot be sent to another process. Give 1 for "
                f"{option('workers')}."
            ) from error
    return done
