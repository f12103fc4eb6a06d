"""Run the published benchmarks, and write what each prints to a file in `benchmarks/results/`.

A file names the commit whose source it measured. One that has today's is not measured again, so a
run that was stopped goes on where it was.
"""

import argparse
import os
import platform
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.published import BENCHMARKS, Benchmark

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks/results"
_PEERS = ".venv-peers/bin/python"
_ONE_CORE = {"OMP_NUM_THREADS": "1", "LOKY_MAX_CPU_COUNT": "1"}


def source_commit() -> str:
    """Return the last commit that changed the library."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(["git", *arguments, "--", "src"], cwd=ROOT, text=True)

    if git("status", "--porcelain"):
        raise SystemExit("A result names the source that it measured. Commit src/ first.")
    return git("log", "-1", "--format=%H")[:7]


def is_current(benchmark: Benchmark, commit: str, folder: Path = RESULTS) -> bool:
    path = folder / f"{benchmark.name}.md"
    return path.exists() and _caption(benchmark, commit) in path.read_text(encoding="utf-8")


def measure(benchmark: Benchmark, commit: str, folder: Path = RESULTS) -> bool:
    """Tell whether it succeeded. If not, its file stays as it was."""
    print(f"Measuring {benchmark.name}", flush=True)
    arguments = shlex.split(benchmark.command.replace("PYTHON", _PEERS))
    if benchmark.resumes:
        arguments += ["--run", commit]
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=ROOT,
        env=os.environ | {"PYTHONUTF8": "1"} | ({} if benchmark.is_timed else _ONE_CORE),
        capture_output=True,
        encoding="utf-8",
    )
    if done.returncode:
        print(f"{benchmark.name} failed:\n{done.stderr}", file=sys.stderr, flush=True)
        return False
    cores = f"{os.cpu_count()} idle cores" if benchmark.is_timed else "one core"
    caption = f"{_caption(benchmark, commit)}, with {cores} of {platform.machine()}."
    page = f"# {benchmark.title}\n\n{caption}\n\n{done.stdout.strip()}\n"
    (folder / f"{benchmark.name}.md").write_text(page, encoding="utf-8")
    print(f"Wrote {benchmark.name}.md", flush=True)
    return True


def _caption(benchmark: Benchmark, commit: str) -> str:
    return f"`python -m {benchmark.command}` printed this at commit {commit}"


def main() -> None:
    by_name = {benchmark.name: benchmark for benchmark in BENCHMARKS}
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=by_name, default=list(by_name))
    parser.add_argument("--list", action="store_true", help="only name those that are due")
    arguments = parser.parse_args()
    commit = source_commit()
    due = [by_name[name] for name in arguments.only if not is_current(by_name[name], commit)]
    if arguments.list:
        print(*(benchmark.name for benchmark in due), sep="\n")
        return

    measured = partial(measure, commit=commit)
    with ThreadPoolExecutor(os.cpu_count()) as cores:
        outcomes = list(cores.map(measured, [x for x in due if not x.is_timed]))
    outcomes += [measured(benchmark) for benchmark in due if benchmark.is_timed]
    if not all(outcomes):
        raise SystemExit(f"{outcomes.count(False)} of {len(due)} benchmarks failed.")


if __name__ == "__main__":
    main()
