"""A real `dask scheduler` and `dask worker` processes, on this machine's loopback address."""

import json
import subprocess
import sys
import time
from contextlib import ExitStack

_LOCAL = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def wait_until(holds, seconds=120):
    deadline = time.monotonic() + seconds
    while not holds():
        assert time.monotonic() < deadline, "waited too long"
        time.sleep(0.05)


class Cluster(ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder, self._file = folder, folder / "scheduler.json"

    def start_scheduler(self):
        process = self._start("scheduler", "--port", "0")
        wait_until(lambda: self._file.exists() and self._file.read_text().rstrip().endswith("}"))
        self.address = json.loads(self._file.read_text())["address"]
        return process

    def start_worker(self, name):
        return self._start("worker", "--name", name, "--nthreads", "1", "--no-nanny")

    def _start(self, role, *flags):
        command = [sys.executable, "-m", "dask", role, "--scheduler-file", self._file]
        log = self.enter_context((self._folder / f"{role}.log").open("a"))
        process = subprocess.Popen([*command, *_LOCAL, *flags], stderr=log, cwd=self._folder)
        self.callback(process.wait)
        self.callback(process.kill)
        return process
