import copy
import gc
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from tdformer.cli import main
from tdformer.models.storing import shipped
from tdformer.settings.tuning import QUICK, TUNING
from tests.helpers.tuned import LEAST_WORK, MODEST_WORK

# Imported libraries keep a great many objects, and searching those for cycles is slow. So the
# collector runs less often, and passes over all that exists before the first test.
gc.set_threshold(20_000)


def pytest_collection_finish():
    gc.freeze()


def lower_the_defaults(monkeypatch, constants):
    for name, tuning in (("TUNING", TUNING), ("QUICK", QUICK)):
        lowered = replace(tuning, **constants)
        monkeypatch.setattr(f"tdformer.api.functions.{name}", lowered)
        monkeypatch.setattr(f"tdformer.api.evaluator.{name}", lowered)


@pytest.fixture
def modest_work(monkeypatch):
    """Let the public functions and the commands work as `MODEST` does."""
    lower_the_defaults(monkeypatch, MODEST_WORK)


@pytest.fixture
def least_work(monkeypatch):
    """Let them work as `LEAST` does, and let a single block set every kernel."""
    lower_the_defaults(monkeypatch, LEAST_WORK)
    model = copy.copy(shipped())
    model.blocks = 1
    monkeypatch.setattr("tdformer.values.features.in_context.shipped", lambda: model)


@pytest.fixture
def separate_rollouts(monkeypatch):
    """Roll each policy out by itself, as with the default number of runs.

    Fewer runs share their float32 products, whose rounding then depends on the other policies.
    """
    monkeypatch.setattr("tdformer.evaluation.imagining.policies._RUNS_AT_ONCE", 0)


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run the command line in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tdformer", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code, out=out, err=err)

    return run
