"""Independent jobs on the machine's cores or on the cluster in use, and results that add up."""

import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import reduce
from itertools import chain, islice
from operator import add
from pickle import PicklingError
from threading import Event
from typing import Any, Protocol, Self, TypeVar

import joblib
import torch

from tdformer.support.checks import require_whole
from tdformer.support.cluster import cluster_threads, on_cluster
from tdformer.support.messages import InputError, option
from tdformer.support.progress import progress_bar

_Job = TypeVar("_Job")
_Done = TypeVar("_Done")
_Other = TypeVar("_Other")


class Additive:
    """A dataclass whose sum is that of each field."""

    def __add__(self, other: Self) -> Self:
        return type(self)(*map(add, vars(self).values(), vars(other).values()))


class Each(list[Any]):
    """A list whose sum is that of each item."""

    def __add__(self, other: list[Any]) -> "Each":
        return Each(map(add, self, other))


def added(parts: Iterable[_Done]) -> _Done:
    return reduce(add, parts)


def in_threads(work: Callable[[_Job], _Done], jobs: Iterable[_Job]) -> Iterator[_Done]:
    """Yield what each job gives, in order, while this thread reads the next ones.

    Torch's threads take a job each, since within one they would mostly wait for each other.
    """
    jobs, threads = iter(jobs), torch.get_num_threads()
    first = deque(islice(jobs, 2))
    if threads == 1 or len(first) < 2:
        yield from map(work, chain(first, jobs))
        return
    running: deque[Future[_Done]] = deque()
    torch.set_num_threads(1)  # new threads take this over
    try:
        with ThreadPoolExecutor(threads) as pool:
            for job in chain((first.popleft() for _ in range(2)), jobs):
                if len(running) == threads:
                    yield running.popleft().result()
                running.append(pool.submit(work, job))
            yield from (x.result() for x in running)
    finally:
        torch.set_num_threads(threads)


class _Cancelled(BaseException):
    """It ends a job whose outcome nobody waits for any more."""


# The events of all the `side_by_side` calls that this thread works for.
_CANCELLATIONS: ContextVar[tuple[Event, ...]] = ContextVar("cancellations", default=())
# The threads that torch had before `on_one_thread`.
_CORES: ContextVar[int | None] = ContextVar("cores", default=None)


@contextmanager
def on_one_thread() -> Iterator[None]:
    """Let each of torch's operations run on one thread. `side_by_side` still uses the others."""
    threads = torch.get_num_threads()
    token = _CORES.set(_CORES.get() or threads)
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        _CORES.reset(token)


def side_by_side(jobs: Sequence[Callable[[], _Done]], device: torch.device) -> list[_Done]:
    """Run the first job in this thread, and each other one in a thread of its own.

    Small operations gain little from several threads each, so this is how they fill the cores. If
    one job fails or is interrupted, the others end at their next `stop_if_cancelled`. On a GPU, or
    if torch is given one thread, the jobs run in turn.
    """
    if not _can_share(len(jobs), device):
        return [job() for job in jobs]
    cancelled = Event()

    def in_background(job: Callable[[], _Done]) -> _Done:
        _CANCELLATIONS.set((*_CANCELLATIONS.get(), cancelled))
        torch.set_num_threads(1)
        return job()

    with on_one_thread(), ThreadPoolExecutor(len(jobs) - 1) as pool:
        running = [pool.submit(copy_context().run, in_background, job) for job in jobs[1:]]
        try:
            return [jobs[0](), *(job.result() for job in running)]
        finally:
            cancelled.set()


def both(
    first: Callable[[], _Done], second: Callable[[], _Other], device: torch.device
) -> tuple[_Done, _Other]:
    """Run two jobs `side_by_side`, which give different kinds of thing."""
    jobs: list[Callable[[], Any]] = [first, second]
    one, other = side_by_side(jobs, device)
    return one, other


class Alternating(Protocol):
    """A job that goes back and forth between the caller's thread and any other."""

    def prepare(self) -> bool:
        """Do the part that needs the caller's thread. Return False if nothing is left to do."""

    def advance(self) -> None:
        """Do the part that any thread may do."""


def alternate(jobs: Sequence[Alternating], device: torch.device) -> None:
    """Run the jobs to their ends. While this thread prepares one, the others advance."""
    if not _can_share(len(jobs), device):
        for job in jobs:
            while job.prepare():
                job.advance()
        return
    threads = ThreadPoolExecutor(len(jobs), initializer=torch.set_num_threads, initargs=(1,))
    with on_one_thread(), threads as pool:
        advancing = deque((job, pool.submit(job.advance)) for job in jobs if job.prepare())
        while advancing:
            job, advanced = advancing.popleft()
            advanced.result()
            if job.prepare():
                advancing.append((job, pool.submit(job.advance)))


def _can_share(jobs: int, device: torch.device) -> bool:
    cores = _CORES.get() or torch.get_num_threads()
    return cores > 1 and jobs > 1 and device.type == "cpu"


def stop_if_cancelled() -> None:
    if any(event.is_set() for event in _CANCELLATIONS.get()):
        raise _Cancelled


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
    try:
        if cluster_threads():
            return list(each_job(title, work, jobs, progress))
        pool = joblib.Parallel(max(1, min(workers, len(jobs))), return_as="generator")
        with warnings.catch_warnings():
            # joblib replaces a worker that has grown, as one does on importing a simulator. No job
            # is lost, but as an error this warning would hang the pool.
            warnings.filterwarnings("ignore", "A worker stopped while some jobs")
            done = pool(joblib.delayed(work)(job) for job in jobs)
            return list(_counted(title, done, len(jobs), progress))
    except PicklingError as error:
        raise InputError(
            "The task or the policy cannot be sent to another process. Give 1 for "
            f"{option('workers')}, and no {option('scheduler')}."
        ) from error


def each_job(
    title: str, work: Callable[[_Job], _Done], jobs: Sequence[_Job], progress: bool
) -> Iterator[_Done]:
    """In the order of the jobs. Without a cluster, one at a time in this process."""
    done = on_cluster(work, jobs) if cluster_threads() else map(work, jobs)
    return _counted(title, done, len(jobs), progress)


def _counted(title: str, done: Iterable[_Done], total: int, progress: bool) -> Iterator[_Done]:
    with progress_bar(title, total, progress) as advance:
        for outcome in done:
            advance(1)
            yield outcome
