"""Jobs on a Dask cluster, for as long as one is in use."""

import asyncio
import importlib.metadata
import os
import platform
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from pickle import PicklingError
from types import ModuleType
from typing import Any, TypeVar

from tdformer.support.messages import ClusterError, InputError, option, printable, quoted

_Job = TypeVar("_Job")
_Done = TypeVar("_Done")

_CONNECT_SECONDS, _WORKER_SECONDS = 5, 60
_INSTALLED = frozenset({"site-packages", "dist-packages"})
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
    import cloudpickle

    client = _client.get()
    parcels = (_Parcel(None, cloudpickle.dumps(partial(work, job))) for job in jobs)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sending large graph")  # a log in memory has to be sent
        futures = [client.submit(_Parcel.__call__, x, pure=False) for x in parcels]
    try:
        for future in futures:
            yield _outcome(client, future)
            future.release()
    finally:
        if client.status == "running":
            client.cancel(futures)


def sendable(function: Callable[..., _Done], noun: str) -> Callable[..., _Done]:
    """Return a user's function in a form that every worker has shown that it can unpack.

    The code of the user's own modules travels with it, since a worker may hold an older version.
    If that cannot be packed, as with a lock or a session, the workers import those modules afresh.
    """
    if (client := _client.get()) is None:
        return function
    own = _own_packages()
    for sent, stale in ((own, []), ([], own)):
        try:
            return _Parcel(function, _tried_on_workers(client, function, sent, stale))
        except (TypeError, ValueError, RuntimeError, PicklingError) as error:
            cause = str(error)
    raise InputError(
        f"{noun} cannot be sent to the workers ({printable(cause)[:200]}). Keep open files, locks "
        f"and connections out of it and install what it imports there, or leave out "
        f"{option('scheduler')}."
    )


def _own_packages() -> list[str]:
    """List the imported packages that are plain Python and not installed, so may be edited."""
    files: dict[str, list[Path]] = {}
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and isinstance(file := vars(module).get("__file__"), str):
            files.setdefault(name.partition(".")[0], []).append(Path(file))
    others = {*sys.stdlib_module_names, "tdformer", "__main__", "__mp_main__"}
    return [
        name
        for name in files.keys() & sys.modules.keys() - others
        if all(x.suffix == ".py" and _INSTALLED.isdisjoint(x.parts) for x in files[name])
    ]


def _tried_on_workers(client: Any, function: Any, sent: list[str], stale: list[str]) -> bytes:
    """Pack it with the code of the `sent` modules, and of any that the workers turn out to lack."""
    import cloudpickle

    with ExitStack() as by_value:
        while True:
            for name in set(sent) - cloudpickle.list_registry_pickle_by_value():
                cloudpickle.register_pickle_by_value(sys.modules[name])
                by_value.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
            packed: bytes = cloudpickle.dumps(function)
            replies = client.run(_try_to_unpack, packed, stale, _this_process()).values()
            if not (failure := next(filter(None, replies), None)):
                return packed
            cause, missing = failure
            if missing not in sys.modules or missing in sent:
                raise PicklingError(cause)
            sent = [*sent, missing]


def _this_process() -> tuple[str, int]:
    return platform.node(), os.getpid()


def _try_to_unpack(
    packed: bytes, stale: list[str], sender: tuple[str, int]
) -> tuple[str, str | None] | None:
    """Return the cause of any failure, and the name of any module that is missing."""
    import cloudpickle

    if sender != _this_process():
        for name in [x for x in list(sys.modules) if x.partition(".")[0] in stale]:
            del sys.modules[name]
        importlib.invalidate_caches()
    try:
        cloudpickle.loads(packed)
    except Exception as error:  # unpacking runs the user's code
        return str(error), error.name if isinstance(error, ModuleNotFoundError) else None
    return None


class _Parcel:
    """A function travels as bytes, so that the scheduler needs neither its modules nor a GPU.

    Dask would also look through a job's lists and dataclasses for tasks, and rebuild them.
    """

    def __init__(self, function: Callable[..., Any] | None, packed: bytes) -> None:
        self._function, self.packed = function, packed

    def __reduce__(self) -> tuple[Any, ...]:
        return _Parcel, (None, self.packed)

    def __call__(self, *arguments: Any) -> Any:
        import cloudpickle

        self._function = self._function or cloudpickle.loads(self.packed)
        return self._function(*arguments)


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
