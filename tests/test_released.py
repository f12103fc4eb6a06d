"""Programs and files that were written for a release keep working.

The files in `stored/` were written by the commit in their name, or by the one that CONTRIBUTING.md
names for their version.
"""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import tdformer
from tdformer.support.storage import Format
from tests.helpers import surface
from tests.helpers.checks import holds
from tests.helpers.decisions import steering
from tests.helpers.stored_objects import AGENTS, EVALUATORS, POLICIES
from tests.helpers.stored_results import measured, sign

STORED = Path(__file__).parent / "stored"
RELEASES = ("v1", "68508d1", "a74a473")


def pinned(name):
    return json.loads((STORED / f"{name}.json").read_text(encoding="utf-8"))


FILES = {
    f"{name}-{version}": expected
    for version in ("v1", "v2", "v3", "v4", "v5", "68508d1", "a74a473")
    for name, expected in pinned(f"results-{version}").items()
}
OBJECTS = pinned("objects-a74a473")
# The defaults that were changed on purpose. Each has an upgrade step in the changelog.
CHANGED = {"*history=1": "*history=None", "*--history=1": "*--history=None"}


def breaks(released, current):
    """Released arguments stay, in their order, and new ones are optional. Any may become so."""
    current = current and [
        x.partition("=")[0] if x.partition("=")[0] in released else x for x in current
    ]
    positional = [each for each in released if not each.startswith("*")]
    return (
        current is None
        or current[: len(positional)] != positional
        or not set(released) <= set(current)
        or any("=" not in new for new in set(current) - set(released))
    )


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("part", ["names", "flags"])
def test_every_released_name_argument_and_flag_is_kept(part, release):
    current, released = getattr(surface, part)(), pinned(f"surface-{release}")[part]
    for name in released.keys() - {"tdformer.Result"}:  # its `history` is no option
        released[name] = [CHANGED.get(x, x) for x in released[name]]
    assert [name for name, old in released.items() if breaks(old, current.get(name))] == []


@pytest.mark.parametrize(
    "current", [None, ["b", "a", "*c=1"], ["a", "b"], ["a", "b", "*c=2"], ["a", "b", "*c=1", "*d"]]
)
def test_a_lost_moved_changed_or_newly_required_argument_is_a_break(current):
    assert breaks(["a", "b", "*c=1"], current)
    assert not breaks(["a", "b", "*c=1"], ["a", "b", "*d=0", "*c=1"])


def lost_keys(name, current):
    released = (pinned(f"surface-{x}")["json"].get(name, ()) for x in RELEASES)
    return set().union(*released) - set(current)


def test_every_released_json_key_is_kept(run):
    """The demo is slow, so its own test checks its keys."""
    current = surface.json_keys(run, [name for name in surface.COMMANDS if name != "demo"])
    lost = {name: lost_keys(name, keys) for name, keys in current.items()}
    assert lost == {name: set() for name in current}


def test_a_file_goes_through_just_the_migrations_after_its_version(tmp_path):
    steps = [lambda found, _, n=n: found["through"].append(n) for n in (1, 2)]
    for known, expected in enumerate([[1, 2], [2], []]):
        Format("thing", "", tuple(steps[:known])).write(tmp_path / "file", {"through": []}, {})
        assert Format("thing", "", tuple(steps)).read(tmp_path / "file")[0]["through"] == expected


@pytest.mark.usefixtures("modest_work")
def test_a_stored_evaluator_opens_answers_and_takes_new_episodes():
    fitted = tdformer.load_evaluator(STORED / "evaluator-v1.safetensors")
    fresh = tdformer.evaluate(steering(True, 10, 4), 0.9, policy=sign, quick=True)
    result = fitted.evaluate(sign)
    widest = 1.5 * np.ptp(fresh.interval)
    assert (result.episodes, holds(result, fresh.value, widest)) == (10, True)
    assert fitted.update(steering(True, 2, 4, seed=1)).evaluate().episodes == 12


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", FILES)
def test_stored_results_open_predict_the_same_and_take_new_episodes(name, saved_again, tmp_path):
    result, expected = tdformer.load_result(STORED / f"{name}.safetensors"), FILES[name]
    if saved_again:
        result.save(tmp_path / "again")
        result = tdformer.load_result(tmp_path / "again")
    assert expected["fields"].items() <= result.to_dict().items()
    found = measured(name.rpartition("-")[0], result)
    assert found.keys() == expected["measured"].keys()
    for key, numbers in expected["measured"].items():
        # An update's interval rests on the folds and on allowances, which are free to change.
        tolerance = 0.3 if key == "updated width" else 1e-7
        np.testing.assert_allclose(found[key], numbers, rtol=tolerance, err_msg=key)


def opened(load, name, saved_again, folder):
    stored = load(STORED / f"{name}-a74a473.safetensors")
    if not saved_again:
        return stored
    stored.save(folder / "again")
    return load(folder / "again")


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", EVALUATORS)
def test_stored_evaluators_answer_as_they_did(name, saved_again, tmp_path):
    fitted, expected = opened(tdformer.load_evaluator, name, saved_again, tmp_path), OBJECTS[name]
    log, _, policy = EVALUATORS[name]
    result = fitted.evaluate(policy)
    # Rollouts may meet other noise, which moves a value by a small part of its interval.
    noise = 0.1 * np.ptp(expected["interval"])
    assert result.value == pytest.approx(expected["value"], abs=noise)
    assert list(result.outcomes) == list(expected["outcomes"])
    assert result.episodes == expected["episodes"]
    if not saved_again:
        assert fitted.update(log(1)).evaluate().episodes == 2 * expected["episodes"]


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", POLICIES)
def test_stored_policies_act_as_they_did(name, saved_again, tmp_path):
    policy, expected = opened(tdformer.load_policy, name, saved_again, tmp_path), OBJECTS[name]
    states = np.reshape(POLICIES[name][1], (-1, 1))
    np.testing.assert_allclose(policy(states), expected["actions"], rtol=1e-5)
    assert repr(policy) == expected["rule"]


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.parametrize("name", AGENTS)
def test_stored_agents_act_as_they_did_and_learn_on(name, saved_again, tmp_path):
    agent, expected = opened(tdformer.load_agent, name, saved_again, tmp_path), OBJECTS[name]
    task, steps, states = AGENTS[name]
    np.testing.assert_allclose(agent(states), expected["actions"], atol=1e-3)
    agent.learn(gym.make(task), 3)
    assert len(agent.log) == steps + 3
