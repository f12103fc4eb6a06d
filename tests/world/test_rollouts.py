"""The rollout loop, and the returns that come of it, against a loop over single runs and steps."""

from dataclasses import dataclass
from itertools import islice

import numpy as np
import pytest
import torch

from tdformer.evaluation.fit.timeline import Timeline
from tdformer.evaluation.imagining.recording import Recorder, UnansweredError
from tdformer.evaluation.imagining.returns import Ledger
from tdformer.evaluation.imagining.runs import Blocks
from tdformer.policies.targets import Target
from tdformer.settings.arguments import Settings
from tdformer.world.base import ALL_MEMBERS, Model, ModelState, Starts, Step
from tdformer.world.rollouts import Rollout

STARTS = [-1.5, -0.4, 0.3, 1.1]
INFLOWS = [0.2, 0.6, 0.4]  # of two members, and last of their mean
BRIM = 1.6  # a level above this is out of range


@dataclass(frozen=True, eq=False)
class TankState(ModelState):
    valve: torch.Tensor
    member: torch.Tensor


@dataclass(frozen=True)
class Tank(Model):
    """An action reaches the level one step late, and a level far from 0 may end the episode."""

    noise: float = 0.0
    members = 2

    def reset(self, starts, member=None):
        if member is None:
            member = torch.full((len(starts),), ALL_MEMBERS)
        return TankState(starts.states, torch.zeros(len(starts)).double(), member)

    def step(self, state, actions, draws):
        level = state.observations[:, 0]
        after = 0.5 * level + state.valve + level.new_tensor(INFLOWS)[state.member]
        if draws is not None:
            after = after + self.noise * (draws - 0.5)
        return Step(
            next_state=TankState(after[:, None], actions[:, 0], state.member),
            ending=0.3 * level**2 / (1 + level**2),
            ongoing=torch.stack([level, actions[:, 0] ** 2], dim=1),
            final=level.new_tensor([-5.0, 0.0]).expand(len(level), 2),
            left_range=after > BRIM,
            disagreement=torch.zeros_like(level),
        )


def levels_of_one_run(rule, level, pushes, member=ALL_MEMBERS):
    """Return the first level and that after each step, which adds one of the `pushes`."""
    levels = [level]
    valve = 0.0
    for push in pushes:
        action = rule(level)
        level = 0.5 * level + valve + INFLOWS[member] + push
        valve = action
        levels.append(level)
    return levels


def return_of_one_run(rule, start, gamma, steps, member=ALL_MEMBERS):
    """Return the expected discounted sums of the reward and of the further outcome."""
    levels = levels_of_one_run(rule, start, [0.0] * steps, member)
    reward = 0.0
    outcome = 0.0
    alive = 1.0
    for step in range(steps):
        level = levels[step]
        ending = 0.3 * level**2 / (1 + level**2)
        reward += gamma**step * alive * ((1 - ending) * level - 5 * ending)
        outcome += gamma**step * alive * (1 - ending) * rule(level) ** 2
        alive *= 1 - ending
    return reward, outcome


def draining(level):
    return -0.3 * level


def filling(level):
    return 0.5 + 0.1 * level


def starts_at(levels):
    return Starts(torch.tensor(levels, dtype=torch.float64)[:, None])


def rollout_of(tank, draw=None):
    return Rollout(tank, tank.reset(starts_at(STARTS)), lambda x, _: draining(x.observations), draw)


def test_runs_that_stop_at_different_steps_each_follow_their_own_path():
    lifetimes = torch.tensor([5, 1, 7, 3])
    draws = np.random.default_rng(0).random((len(STARTS), 7))
    columns = iter(torch.from_numpy(draws.T))
    rollout = rollout_of(Tank(noise=1.0), draw=lambda runs: next(columns)[runs])

    paths = [[start] for start in STARTS]
    for step, moment in enumerate(rollout):
        for row, run in enumerate(moment.runs.tolist()):
            assert float(moment.state.observations[row]) == paths[run][-1]
            assert float(moment.actions[row]) == draining(paths[run][-1])
            paths[run].append(float(moment.step.next_state.observations[row]))
        rollout.keep(lifetimes[moment.runs] > step + 1)

    for run, start in enumerate(STARTS):
        pushes = draws[run, : lifetimes[run]] - 0.5
        assert paths[run] == pytest.approx(levels_of_one_run(draining, start, pushes))


def test_a_restarted_run_forgets_its_past_and_the_others_go_on():
    tank = Tank(noise=1.0)  # which runs without draws do not meet
    rollout = rollout_of(tank)
    is_over = [False, True, False, True]
    list(islice(rollout, 2))
    rollout.restart(torch.tensor(is_over), tank.reset(starts_at([2.0] * 4)))
    list(islice(rollout, 3))

    restarted = levels_of_one_run(draining, 2.0, [0.0] * 3)[-1]
    for run, start in enumerate(STARTS):
        unbroken = levels_of_one_run(draining, start, [0.0] * 5)[-1]
        expected = restarted if is_over[run] else unbroken
        assert float(rollout.state.observations[run]) == pytest.approx(expected)


class Rule(Target):
    def __init__(self, rule, dither=0.0):
        self.rule = rule
        self.dither = dither

    def at(self, states, stream=0, as_rows=False):
        raise AssertionError("A rollout asks only for actions.")

    def act(self, states, rng, uniform):
        noise = torch.from_numpy(rng.normal(size=len(states))) + uniform
        return self.rule(states) + self.dither * noise[:, None]


def imagine(policies, settings, *, starts=STARTS, noise=0.0):
    """Roll the policies out together. Each comes with its number of blocks, up to 8."""
    tank = Tank(noise)
    timeline = Timeline.of(settings)
    order = np.arange(len(starts))
    blocks = [Blocks(count, tank.members, timeline) for _, count in policies]
    runs = [each.runs(order) for each in blocks]
    recorder = Recorder(
        model=tank,
        starts=starts_at(starts),
        blank_action=torch.zeros(1).double(),
        most_runs=len(Blocks(8, tank.members, timeline).runs(order)),
        settings=settings,
    )
    found = recorder.record([policy for policy, _ in policies], runs)
    for place, record in enumerate(found):
        if not isinstance(record, UnansweredError):
            ledger = Ledger(record, runs[place], blocks[place], settings)
            found[place] = ledger.imagined(strange_disagreement=1.0, width=1)
    return found


@pytest.mark.parametrize(("gamma", "horizon"), [(0.9, 1), (0.9, 8), (1.0, 12)])
def test_each_return_is_discounted_and_weighed_by_the_chance_to_get_there(gamma, horizon):
    rules = [draining, filling]
    settings = Settings(gamma=gamma, horizon=horizon)
    found = imagine([(Rule(x), 4) for x in rules], settings)
    for rule, imagined in zip(rules, found, strict=True):
        assert np.bincount(imagined.origins).tolist() == [4] * len(STARTS)
        expected = [
            return_of_one_run(rule, STARTS[origin], gamma, horizon) for origin in imagined.origins
        ]
        assert imagined.returns == pytest.approx(np.array(expected))


@pytest.mark.parametrize("gamma", [0.5, 0.8])
def test_without_a_horizon_the_last_step_stands_for_all_that_follow(gamma):
    def closed(level):
        return 0 * level

    at_rest = 2 * INFLOWS[ALL_MEMBERS]  # every step then pays alike
    (imagined,) = imagine([(Rule(closed), 8)], Settings(gamma=gamma), starts=[at_rest])
    expected, _ = return_of_one_run(closed, at_rest, gamma, steps=300)
    # The rest is shortened by the mean hazard of all runs, and the members rest at other levels.
    assert imagined.returns[:, 0] == pytest.approx(expected, rel=1e-4)


def test_each_member_has_the_value_of_its_own_runs():
    (imagined,) = imagine([(Rule(draining), 4)], Settings(gamma=0.9, horizon=8), starts=[0.3])
    values = np.array([return_of_one_run(draining, 0.3, 0.9, 8, member) for member in (0, 1)])
    assert imagined.members == pytest.approx(values - values.mean(axis=0))


def test_only_runs_that_leave_the_range_are_uncovered():
    settings = Settings(gamma=0.9, horizon=10)
    inside, outside = imagine([(Rule(draining), 4), (Rule(filling), 4)], settings, starts=[0.3])

    levels = levels_of_one_run(filling, 0.3, [0.0] * 10)
    steps = next(step for step, level in enumerate(levels) if level > BRIM)
    alive = np.prod([1 - 0.3 * level**2 / (1 + level**2) for level in levels[:steps]])
    assert inside.uncovered == 0
    assert outside.uncovered == pytest.approx(0.9**steps * alive)


def test_a_random_policy_meets_the_same_noise_in_any_company():
    def failing(level):
        raise KeyError("no such state")

    settings = Settings(gamma=0.8)
    own = (Rule(draining, dither=0.2), 5)
    company = [(Rule(filling, dither=0.5), 8), (Rule(failing), 3), own, (Rule(draining), 2)]
    (alone,) = imagine([own], settings, noise=1.0)
    _, failed, together, _ = imagine(company, settings, noise=1.0)
    (reseeded,) = imagine([own], Settings(gamma=0.8, seed=1), noise=1.0)

    assert isinstance(failed, UnansweredError)
    assert together.returns == pytest.approx(alone.returns)
    assert together.members == pytest.approx(alone.members)
    assert reseeded.returns != pytest.approx(alone.returns, abs=0.01)
