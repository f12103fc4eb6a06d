"""A policy's imagined episodes. Every policy meets the same starts and the same noise."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.dynamics.model import Model
from tdformer.evaluation.scores import beyond_chance
from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.policies.calling import one_blas_thread
from tdformer.policies.targets import Target
from tdformer.settings.arguments import Settings
from tdformer.support.messages import InputError, option
from tdformer.td.context import Context
from tdformer.transitions.log import Log
from tdformer.transitions.survey import episode_worth, steps_worth


class UnansweredError(InputError):
    """A policy may know the logged states only, as one that looks them up does."""


@contextmanager
def asking_off_the_log() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise UnansweredError(
            f"The policy failed on a state that the model imagined ({type(error).__name__}: "
            f"{error}). Let it answer for any state, or set {option('estimator')} to 'td'."
        ) from error


class Moment(NamedTuple):
    """A moment is one step of the rollouts that still follow the members' mean.

    Attributes:
        rollouts: their places among those that started.
        ongoing, final: their mean rewards if the episode goes on, and if it ends.
        lost: they have left the log's range, and that counts as a termination.
        stands_for: the discounted number of steps whose rewards are taken to be the same.
    """

    rollouts: Integers
    ongoing: Floats
    final: Floats
    ending: Floats
    lost: Flags
    discount: float
    stands_for: float


@dataclass(frozen=True, eq=False)
class Rollouts:
    """Rollouts hold what came of one policy from some start states.

    Returns have a column for each amount.

    Attributes:
        returns: those of the rollouts that followed the members' mean.
        origins: the index of the state from which each of those started.
        members: how far each member's own mean return is from that of all.
        averaging: how far that is from the return under their mean.
        uncovered: the discounted chance of going far out of the log's range, or on for too long.
        moments: every step, for the distribution of returns.
        tokens, amounts: some of the imagined transitions, and what they paid.
        visits: each token's part in the expected discounted number of steps.
        disagreement: that of the members at each token.
    """

    returns: Tensor
    origins: Tensor
    members: Tensor
    averaging: list[float]
    uncovered: float
    moments: list[Moment]
    tokens: Context
    amounts: Tensor
    visits: Tensor
    disagreement: Tensor


def roll_out(
    model: Model, target: Target, starts: Tensor, log: Log, settings: Settings
) -> Rollouts:
    """Roll a policy out in the model.

    In each block of rollouts, one follows each member, and twice as many follow their mean.

    A termination lowers a rollout's weight by its chance. As the discount falls, fewer blocks are
    carried on, in proportion to its square root, and the last steps' rewards stand for the rest.
    """
    tuning, members = settings.tuning, model.members
    gamma, block, blocks = settings.gamma, 3 * members, _blocks(model, target, log, settings)
    group = (torch.arange(blocks * block) % block).clamp(max=members)
    mixtures = torch.cat([torch.eye(members), torch.full((members, 1), 1 / members)], 1).float()
    of_mean = group == members
    turn = (of_mean.cumsum(dim=0) - 1).where(of_mean, torch.arange(len(group)) // block)
    origins = torch.from_numpy(settings.rng(10).permutation(len(starts)))[turn % len(starts)]
    states = starts[origins]

    alive, lost = torch.ones(len(group), dtype=torch.float64), torch.zeros_like(of_mean)
    shares = alive / torch.where(of_mean, block - members, 1)
    values, errors = (alive.new_zeros(count, log.amounts) for count in (members + 1, len(alive)))
    uncovered, moments, memory, rows = 0.0, list[Moment](), None, torch.arange(len(alive))
    noise, choices, record = settings.rng(11), settings.rng(12), list[tuple[Tensor, ...]]()
    last = model.inputs.last_actions(log.sample, torch.zeros_like(group))
    with one_blas_thread():
        for step, (discount, worth) in enumerate(_discounts(settings)):
            kept = block * math.ceil(blocks * min(1, 2 * discount**0.5))
            uniform = torch.from_numpy(noise.random((2, kept)))
            stays = ((rows < kept) & (alive[rows] > tuning.negligible)).nonzero()[:, 0]
            if not len(rows := rows[stays]):
                break
            now, own = states[rows], group[rows]
            with asking_off_the_log():
                memory = memory and memory[stays.numpy()]
                actions, memory = target.step(now, memory, choices, uniform[0, rows])
            made = model.step(now, actions, last[rows], mixtures[:, own], uniform[1, rows])
            weight = (alive * shares)[rows] * (discount * block / kept)

            # A constant hazard shortens what the last steps stand for.
            stands_for = 1 / (1 / worth + (1 - 1 / worth) * float(made.ending.mean()))
            amounts, paid = made.amounts, torch.zeros_like(errors[:kept])
            paid[rows] = weight[:, None] * amounts * stands_for
            means = torch.zeros_like(values).index_add_(0, group[:kept], paid)
            values += means
            errors[:kept] += paid - means[group[:kept]] * shares[:kept, None] * (block / kept)

            visits, going_on = weight * (own == members), 1 - made.ending
            leaves = made.left | (step + 1 == tuning.longest_rollout != settings.stages)
            uncovered += gamma * float((visits * going_on)[leaves & ~lost[rows]].sum())
            lost[rows] |= leaves
            going_on *= ~(ends := made.left & model.leaving_ends)
            record.append((rows, now, actions, amounts, going_on, visits, made.disagreement))
            parts = turn[rows], made.ongoing[:, 0], made.final[:, 0], made.ending, ends
            moments.append(
                Moment._make([*(x[of_mean[rows]].numpy() for x in parts), discount, stands_for])
            )
            alive[rows] *= going_on
            states[rows], last[rows] = made.states, model.inputs.then(last[rows], actions)

    returns = values[-1] + errors[of_mean] * of_mean.sum()
    # Members share their starts and few rollouts, so only what differs beyond chance is theirs.
    apart, own = errors[~of_mean].unflatten(0, (-1, members)), values[:-1] - values[:-1].mean(dim=0)
    by_chance = (apart - apart.mean(dim=1, keepdim=True)).square().sum(dim=(0, 1))
    own *= (1 - by_chance / own.square().sum(dim=0)).nan_to_num(0).clamp(min=0).sqrt()
    noises = torch.hypot(errors[of_mean].norm(dim=0), apart.flatten(0, 1).norm(dim=0) / members)
    gaps = zip((values[:-1].mean(dim=0) - values[-1]).tolist(), noises.tolist(), strict=True)
    averaging = [math.copysign(beyond_chance(gap, chance), gap) for gap, chance in gaps]
    found = returns, origins[of_mean], own, averaging, min(uncovered, 1.0), moments
    return Rollouts(*found, *_tokens(record, of_mean, settings))


def _blocks(model: Model, target: Target, log: Log, settings: Settings) -> int:
    tuning, steps = settings.tuning, episode_worth(log.totals, settings.gamma, settings.stages)
    size = target.work + sum(layer[0].numel() for layer in model.moves.network.layers)
    least, most = tuning.rollouts
    count = min(max(tuning.rollout_work / (size * steps), least), most)
    return math.ceil(count / (3 * model.members))


def _discounts(settings: Settings) -> list[tuple[float, float]]:
    """Return each imagined step's discount, and the discounted steps that it stands for."""
    gamma, horizon, tuning = settings.gamma, settings.stages, settings.tuning
    every = (gamma**step for step in range(tuning.longest_rollout)[:horizon])
    discounts = [discount for discount in every if discount >= tuning.last_discount]
    rest = steps_worth(gamma, horizon and horizon - len(discounts) + 1)
    worths = [1.0] * (len(discounts) - 1) + [rest if math.isfinite(rest) else 1.0]
    return list(zip(discounts, worths, strict=True))


def _tokens(
    record: list[tuple[Tensor, ...]], of_mean: Tensor, settings: Settings
) -> tuple[Context, Tensor, Tensor, Tensor]:
    """Return random windows of the mean's rollouts, with their amounts, visits and disagreement."""
    tuning, (rollout, *parts) = settings.tuning, map(torch.cat, zip(*record, strict=True))
    order = rollout.argsort(stable=True)
    order = order[of_mean[rollout[order]]]
    window = np.arange(len(order)) // tuning.imagined_window
    rank = settings.rng(13).permutation(window[-1] + 1)[window]
    places = torch.from_numpy(
        np.flatnonzero(rank < tuning.imagined_tokens // tuning.imagined_window)
    )
    states, actions, amounts, going_on, visits, disagreement = (x[order[places]] for x in parts)
    own = rollout[order[places]]
    followed = (places.roll(-1) == places + 1) & (own.roll(-1) == own)
    is_source = followed | (going_on == 0)
    discounts = settings.gamma * going_on * followed
    amounts = amounts * is_source[:, None]
    tokens = Context(states, actions, amounts[:, 0], discounts, is_source, (0, len(places)))
    return tokens, amounts, visits * parts[4].sum() / visits.sum(), disagreement
