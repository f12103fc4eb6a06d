"""Run a study's experiments, and write what they found."""

import json
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
import torch

import tdformer
from tdformer.report.figures import as_png
from tdformer.studies.claims import Claim, verdicts
from tdformer.studies.experiments import Setup
from tdformer.support.checks import require
from tdformer.support.devices import usable_device
from tdformer.support.files import write_atomically
from tdformer.support.messages import InputError, listed, printable

_FORMAT = {"format": "tdformer-study", "version": 1}


@dataclass(frozen=True)
class Outcome:
    claims: list[Claim]
    summary: dict[str, Any]


def run_study(
    name: str,
    folder: Path,
    *,
    quick: bool,
    first_seed: int,
    seeds: int | None,
    device: str,
    announce: Callable[[str], None],
    only: str | None = None,
) -> Outcome:
    """Run all of a study's experiments, or `only` one.

    A study's package has `EXPERIMENTS` by name, and the `SEEDS` of a full and a quick run.
    """
    study, started = import_module(f"tdformer.studies.{name.replace('-', '_')}"), time.monotonic()
    experiments = study.EXPERIMENTS
    if only is not None:
        require("--only", only, only in experiments, f"one of {listed(experiments)}")
        experiments = {only: experiments[only]}
    chosen = tuple(range(first_seed, first_seed + (seeds or study.SEEDS[quick])))
    folder, usable = _made(folder), usable_device(device, torch.float32)
    # Other processes may have another working folder.
    setup = Setup(chosen, quick, folder.resolve(), usable, progress=True)
    # A quick run never replaces a full one's files.
    stem = folder / (f"{name}-quick" if quick else name)
    # Nor do one experiment's tables replace the whole study's.
    tables = stem if only is None else f"{stem}-{only}"

    claims, numbers, files = [], {}, {}
    for i, (title, experiment) in enumerate(experiments.items(), start=1):
        announce(f"{title} ({i} of {len(experiments)})")
        findings = experiment(setup)
        claims += findings.claims
        numbers[title] = findings.numbers
        if findings.figure is not None:
            files[f"{stem}-{title}.png"] = as_png(findings.figure)
    summary = _plain(
        {
            "study": name,
            "quick": quick,
            "seeds": chosen,
            "seconds": round(time.monotonic() - started, 1),
            "versions": {"tdformer": tdformer.__version__, "torch": torch.__version__},
            "verdicts": verdicts(claims),
            "claims": [claim.to_dict() for claim in claims],
        }
    )
    raw = json.dumps(_FORMAT | summary | {"numbers": _plain(numbers)}, allow_nan=False)
    files |= {f"{tables}.md": _markdown(claims).encode(), f"{tables}.json": raw.encode()}
    for path, content in files.items():
        write_atomically(path, content)
    return Outcome(claims, summary | {"files": list(files)})


def _made(folder: Path) -> Path:
    folder = folder.expanduser()
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{printable(folder)} is a file. Give a folder with --out.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _markdown(claims: list[Claim]) -> str:
    """The verdicts, the measurements behind them, and our own findings."""
    tables = [[{"The paper's claim": x, "Verdict": y} for x, y in verdicts(claims).items()]]
    tables += [[c.cells() for c in claims if c.source == source] for source in ("paper", "ours")]
    return "\n".join(_table(cells) for cells in tables if cells)


def _table(cells: list[dict[str, str]]) -> str:
    rows = [cells[0], ["---"] * len(cells[0]), *(row.values() for row in cells)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def _plain(value: Any) -> Any:
    """As JSON takes it. A number that is not finite becomes None."""
    if isinstance(value, np.ndarray | np.generic | torch.Tensor):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
