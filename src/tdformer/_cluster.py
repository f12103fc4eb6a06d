"""Jobs on a Dask cluster, for as long as one is in use."""

import asyncio
import importlib.metadata
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from pickle import PicklingError
from typing import Any, TypeVar

from tdformer._messages import ClusterError, InputError, option, printable, quoted

_Job = TypeVar("_Job")
_Done = TypeVar("_Done")

_CONNECT_SECONDS, _WORKER_SECONDS = 5, 60
_client: ContextVar[Any] = ContextVar("client", default=None)


@contextmanager
def spread_over(scheduler: Any) -> Iterator[None]:
    """`scheduler` is an address, a `Client` that stays open afterwards, or None for no change."""
    with ExitStack() as stack:
        if scheduler is not None:
            client = _connected(scheduler, stack)
            _check_workers(client)
            stack.callback(_client.reset, _client.set(client))
        yield


def cluster_threads() -> int:
    """0 without a cluster."""
    client = _client.get()
    return 0 if client is None else max(1, sum(client.nthreads().values()))


def on_cluster(work: Callable[[_Job], _Done], jobs: Sequence[_Job]) -> Iterator[_Done]:
    """In the order of the jobs. Dask runs those of a lost worker again."""
    client = _client.get()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")  # a log in memory has to be sent
        futures = [client.submit(_run, _Sealed(work, job), pure=False) for job in jobs]
    try:
        for future in futures:
            yield _outcome(client, future)
            future.release()
    finally:
        if client.status == "running":
            client.cancel(futures)


def sendable(function: Callable[..., _Done], noun: str) -> Callable[..., _Done]:
    """A user's function in a form that every worker has shown that it can unpack.

    Where the workers lack a module that it needs, the module's code travels with it.
    """
    if (client := _client.get()) is None:
        return function
    import cloudpickle

    with ExitStack() as by_value:
        try:
            while True:
                parcel = _Parcel(function, cloudpickle.dumps(function))
                replies = client.run(_try_to_unpack, parcel.packed).values()
                if not (failure := next(filter(None, replies), None)):
                    return parcel
                cause, missing = failure
                sent = cloudpickle.list_registry_pickle_by_value()
                if missing not in sys.modules or missing in sent:
                    break
                cloudpickle.register_pickle_by_value(sys.modules[missing])
                by_value.callback(cloudpickle.unregister_pickle_by_value, sys.modules[missing])
        except (TypeError, ValueError, RuntimeError, PicklingError) as error:
            cause = str(error)
    raise InputError(
        f"{noun} cannot be sent to the workers ({printable(cause)[:200]}). Keep open files, locks "
        f"and connections out of it and install what it imports there, or leave out "
        f"{option('scheduler')}."
    )


class _Parcel:
    """It travels as bytes, so that the scheduler need not be able to unpack it."""

    def __init__(self, function: Callable[..., Any] | None, packed: bytes) -> None:
        self._function, self.packed = function, packed

    def __reduce__(self) -> tuple[Any, ...]:
        return _Parcel, (None, self.packed)

    def __call__(self, *arguments: Any) -> Any:
        import cloudpickle

        self._function = self._function or cloudpickle.loads(self.packed)
        return self._function(*arguments)


def _try_to_unpack(packed: bytes) -> tuple[str, str | None] | None:
    """On failure, the cause and the name of any module that is missing."""
    import cloudpickle

    try:
        cloudpickle.loads(packed)
    except Exception as error:  # unpacking runs the user's code
        return str(error), error.name if isinstance(error, ModuleNotFoundError) else None
    return None


class _Sealed:
    """Dask would look through a job's lists and dataclasses for tasks, and rebuild them."""

    def __init__(self, work: Callable[[Any], Any], job: Any) -> None:
        self.work, self.job = work, job


def _run(sealed: _Sealed) -> Any:
    return sealed.work(sealed.job)


def _connected(scheduler: Any, stack: ExitStack) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise InputError(
            f"{option('scheduler')} needs Dask. In tdformer's folder, run: pip install '.[dask]'"
        ) from error
    if isinstance(scheduler, Client) and scheduler.status == "running":
        return scheduler
    remedy = "Give the address that `dask scheduler` prints, such as tcp://127.0.0.1:8786"
    if not isinstance(scheduler, str) or not scheduler.strip():
        raise InputError(
            f"{option('scheduler')} is {quoted(scheduler)}. {remedy}, or an open Dask client."
        )
    try:
        with ThreadPoolExecutor(1) as thread:  # a notebook's own event loop is already running
            thread.submit(asyncio.run, _greet(scheduler)).result()
        client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
    except Exception as error:  # whatever else listens there may answer with anything
        cause = printable(error)[:200] or f"no reply in {_CONNECT_SECONDS} s"
        raise InputError(
            f"No Dask scheduler answers at {quoted(scheduler)} ({cause}). "
            f"{remedy}, or leave it out to work on this machine."
        ) from error
    stack.callback(client.close)
    return client


async def _greet(address: str) -> None:
    """A `Client` would wait for ever on a port that is open but silent."""
    from distributed import Security
    from distributed.comm import connect

    security = Security().get_connection_args("client")
    comm = await asyncio.wait_for(connect(address, **security), _CONNECT_SECONDS)
    await comm.close()


def _check_workers(client: Any) -> None:
    _wait_for_a_worker(client)
    ours = importlib.metadata.version("tdformer")
    found = client.run(importlib.metadata.version, "tdformer", on_error="return")
    for worker, theirs in found.items():
        if isinstance(theirs, str | ImportError) and theirs != ours:
            has = f"tdformer {quoted(theirs)}" if isinstance(theirs, str) else "no tdformer"
            raise InputError(
                f"The worker at {printable(worker)} has {has}. Install version {ours} for the "
                "scheduler and every worker."
            )


def _wait_for_a_worker(client: Any) -> None:
    deadline = time.monotonic() + _WORKER_SECONDS
    while not client.nthreads():
        if time.monotonic() > deadline:
            raise ClusterError(
                f"The scheduler has had no workers for {_WORKER_SECONDS} seconds. Start some with "
                "`dask worker`, and run this again."
            )
        time.sleep(0.2)


def _outcome(client: Any, future: Any) -> Any:
    from distributed import KilledWorker
    from distributed.comm import CommClosedError

    lost = "The connection to the scheduler was lost. Check that it runs, and run this again."
    try:
        while not future.done():
            try:
                future.exception(timeout=1)
            except TimeoutError:
                if client.status != "running":
                    raise ClusterError(lost) from None
                _wait_for_a_worker(client)
        return future.result()
    except KilledWorker as error:
        raise ClusterError(
            "Several workers died on the same job. Give each thread of a worker 2 GB of memory, "
            "and see the workers' logs."
        ) from error
    except (CancelledError, CommClosedError) as error:
        raise ClusterError(lost) from error
