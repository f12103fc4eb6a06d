"""`play`: what the model is shown, and what its actions earn."""

import numpy as np
import pytest
import torch

from tdformer import InputError
from tdformer.models import QLearningTransformer, SoftmaxTDTransformer
from tdformer.pretraining import play, playing
from tdformer.tasks import Bandits, BoyanChains, Darkroom, RandomMDPs
from tests.helpers.contexts import assert_equal


def preferring(*outputs):
    return lambda _, queries: torch.tensor(outputs).expand(len(queries), 1, -1)


@pytest.mark.parametrize("context", [None, 3])
def test_a_model_reads_its_own_steps_and_no_labels(context):
    calls = []

    def model(seen, queries):
        calls.append((seen, queries))
        return preferring(0.0, 1.0, 0.0)(seen, queries)

    played = play(model, RandomMDPs(horizon=4), episodes=2, tasks=2, context=context)
    assert len(calls) == 7
    for t, (seen, queries) in enumerate(calls, start=1):
        expected = played.steps[:, max(t - (context or t), 0) : t]
        torch.testing.assert_close(vars(seen), vars(expected))
        assert seen.optimal_values is None
        assert_equal(queries[:, 0], played.steps.states[:, t])
    assert (played.steps.actions[:, 1:] == 1).all()
    assert_equal(played.returns[:, 1], played.steps.rewards[:, 4:].sum(dim=1))


def test_a_pull_s_regret_is_its_arm_s_gap():
    tasks = Bandits(arms=3).draw(5, np.random.default_rng(0))
    played, means = play("random", tasks, episodes=6), tasks.rewards[:, 0]
    assert_equal(played.optimal_returns, means.amax(dim=1))
    assert_equal(played.regret, means.amax(1, keepdim=True) - means.gather(1, played.steps.actions))


@pytest.mark.parametrize(
    ("outputs", "temperature", "share"),
    [((0.0, np.log(9)), 2, 0.75), ((1.0, 1.0), 0, 0.5), ((0.0, 0.01), 0, 1)],
)
def test_actions_are_drawn_at_the_temperature_and_ties_by_chance(outputs, temperature, share):
    played = play(preferring(*outputs), Bandits(arms=2), 20, temperature=temperature)
    assert played.steps.actions[:, 1:].double().mean() == pytest.approx(share, abs=0.03)


@pytest.mark.parametrize("options", [{"sink_value": 3, "sharpness": 5}, {"sharpness": 2000}])
def test_the_table_form_and_the_plain_call_play_alike(options, monkeypatch):
    """At the higher sharpness, the table form must leave many steps to the plain call."""
    monkeypatch.setattr(playing, "_SCORES_AT_ONCE", 200)
    model = QLearningTransformer(8, 3, actions=3, **options)
    fast, plain = (
        play(player, RandomMDPs(horizon=6), 2, tasks=4) for player in (model, model.forward)
    )
    assert torch.equal(fast.steps.actions, plain.steps.actions)


def test_a_sink_explores_bandits_as_well_as_thompson_sampling():
    players = [QLearningTransformer(1, 1, actions=5, sink_value=x) for x in (1.5, None)]
    sink, greedy, thompson = (
        play(player, Bandits(), 150, tasks=100).regret.sum(dim=1).mean()
        for player in (*players, "teacher")
    )
    assert sink < thompson < greedy


def test_a_sink_finds_the_goal_of_a_room():
    model = QLearningTransformer(2, 8, actions=5, sink_value=8, sink_count=0.01)
    played = play(model, Darkroom(size=4, horizon=15), episodes=7, tasks=12)
    first, *_, last = played.returns.mean(dim=0) / played.optimal_returns.mean()
    assert first < 0.6 < 0.95 < last


@pytest.mark.parametrize(
    ("model", "source", "message"),
    [
        (SoftmaxTDTransformer(1, 1), Bandits(), "a number for each"),
        (QLearningTransformer(1, 1, actions=6), Bandits(), "has 5 actions"),
        (QLearningTransformer(3, 1, actions=5), Bandits(), "built for 3"),
        (preferring(np.nan, 0.0), Bandits(arms=2), "not finite"),
        ("thompson", Bandits(), '"teacher"'),
        ("random", Bandits, "an instance"),
        ("random", BoyanChains(), "no tasks to act in"),
    ],
)
def test_bad_arguments_are_refused(model, source, message):
    with pytest.raises(InputError, match=message):
        play(model, source, 3, tasks=2)
