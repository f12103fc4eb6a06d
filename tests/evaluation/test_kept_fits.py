"""A kept fit is never lost or counted twice in silence, and heeds the flags that it is given."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import tdformer
from tdformer import InputError
from tests.helpers.checks import codes


def clicks(rows, seed=0):
    """Only eight kinds of episode, so that single ones recur by chance."""
    state, action, reward = np.random.default_rng(seed).integers(2, size=(3, rows))
    return pd.DataFrame({"state": state, "action": action, "reward": reward})


def fitted(source, **options):
    log = tdformer.load(source, state="state", one_step=True)
    return tdformer.fit(log, 1, quick=True, **options)


def is_warned(evaluator):
    return "repeated_episodes" in codes(evaluator.evaluate())


@pytest.fixture
def saved(run):
    """A log and its fit, in the folder where `run` runs."""
    clicks(200).to_csv("log.csv", index=False)
    fitted("log.csv", confidence=0.5, seed=3).save("fit")
    return {name: Path(name).read_bytes() for name in ("log.csv", "fit")}


def unchanged(files):
    return all(Path(name).read_bytes() == content for name, content in files.items())


@pytest.mark.parametrize(
    ("added", "expected"),
    [
        (clicks(600), True),
        (clicks(600).sample(frac=1, random_state=0), True),
        (clicks(600)[400:], True),
        (pd.concat([clicks(600)[450:], clicks(900, seed=1)]), True),
        (clicks(600, seed=1), False),
        (clicks(40, seed=2), False),
    ],
    ids=["all", "shuffled", "a part", "an overlap", "new", "a few new"],
)
def test_only_episodes_that_the_fit_has_are_warned_of(added, expected):
    assert is_warned(fitted(clicks(600)).update(added)) == expected


def test_sorted_logs_do_not_pass_for_copies():
    first, second = (clicks(600, seed).sort_values(["state", "action"]) for seed in (0, 1))
    assert not is_warned(fitted(first).update(second))


def test_the_warning_outlasts_saving_and_later_updates(tmp_path):
    second = clicks(300, seed=1)
    fitted(clicks(300)).update(second).update(second).save(tmp_path / "fit")
    assert is_warned(tdformer.load_evaluator(tmp_path / "fit").update(clicks(300, seed=2)))


@pytest.mark.parametrize("target", ["fit", "log.csv"])
def test_no_answer_of_a_loaded_fit_replaces_it_or_its_log(saved, target):
    fit = tdformer.load_evaluator("fit")
    comparison = fit.compare({"same": lambda states: states["state"]}, estimator="td")
    for write in (
        fit.evaluate().save,
        fit.evaluate().update(clicks(50, seed=1)).save,
        fit.update(clicks(50, seed=1)).evaluate().save,
        comparison.results["same"].save,
        fit.improve().policy.save,
        lambda path: tdformer.write_report(comparison, fit, path),
    ):
        with pytest.raises(InputError, match="would overwrite"):
            write(target)
    assert unchanged(saved)


def test_a_fit_in_memory_keeps_its_file_which_only_a_fit_replaces(tmp_path):
    fit = fitted(clicks(100))
    result = fit.evaluate()
    fit.save(tmp_path / "fit")
    with pytest.raises(InputError, match="the evaluator that is saved there"):
        result.save(tmp_path / "fit")
    fit.update(clicks(50, seed=1)).save(tmp_path / "fit")
    assert tdformer.load_evaluator(tmp_path / "fit").evaluate().episodes == 150


def test_a_report_does_not_replace_the_result_that_it_shows(saved):
    fit = tdformer.load_evaluator("fit")
    fit.evaluate().save("result")
    with pytest.raises(InputError, match="the result that is saved there"):
        tdformer.write_report(tdformer.load_result("result"), fit, "result")


def test_a_fit_still_knows_its_log_after_both_have_moved(saved):
    Path("moved").mkdir()
    for name in saved:
        shutil.move(name, "moved")
    result = tdformer.load_evaluator("moved/fit").evaluate()
    result.save("log.csv")
    with pytest.raises(InputError, match="would overwrite"):
        result.save("moved/log.csv")


@pytest.mark.parametrize(
    "command",
    [
        "evaluate fit --values log.csv",
        "evaluate log.csv --gamma 1 --one-step --save fit",
        "improve fit --save log.csv",
        "compare fit --report log.csv",
    ],
)
def test_no_command_replaces_a_fit_or_its_log(run, saved, command):
    refused = run(*command.split())
    assert (refused.status, refused.out, "would overwrite" in refused.err) == (2, "", True)
    assert unchanged(saved)


def test_flags_count_even_if_they_equal_their_defaults(run, saved):
    for flags, level in (([], 0.5), (["--confidence", 0.95], 0.95)):
        assert json.loads(run("evaluate", "fit", *flags, "--json").out)["confidence"] == level
        improved = json.loads(run("improve", "fit", *flags, "--json").out)
        assert improved["results"]["logged"]["confidence"] == level
    assert "another seed" in run("compare", "fit", "--seed", 0).err


def test_a_fit_stands_for_its_log_in_every_command(run, saved):
    assert json.loads(run("inspect", "fit", "--json").out)["episodes"] == 200
    run("fit", "fit", "--gamma", 0.5, "--quick", "--save", "again")
    assert tdformer.load_evaluator("again").evaluate().gamma == 0.5
    fitted(clicks(50, seed=1)).save("more")
    assert (
        json.loads(run("update", "fit", "more", "--save", "fit", "--json").out)["episodes"] == 250
    )


@pytest.mark.parametrize("kept", [40, -100])
@pytest.mark.parametrize("command", ["evaluate cut", "inspect cut", "update cut log.csv"])
def test_a_fit_that_was_cut_short_is_called_damaged(run, saved, command, kept):
    Path("cut").write_bytes(saved["fit"][:kept])
    assert "cut is damaged" in run(*command.split()).err
