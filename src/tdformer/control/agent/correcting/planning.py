"""Conservative policy iteration on a correction δ, by paired runs in the model.

From each of some starts, two runs differ only in their first action, by ±ε. They meet the same
disturbances, so the difference of their returns is the advantage A of more over less, with little
noise. That shows an effect which comes late, where TD would lose it. A round is then

    δ ← δ + α · (the kernel regression of A on the situation),

with the α that earns most in further runs. It may be 0, so no round makes δ worse in the model.
"""

from itertools import islice

import torch
from torch import Tensor

from tdformer.control.agent.correcting.correction import Correction, Reading
from tdformer.control.agent.correcting.imagining import Runs, World, following
from tdformer.control.agent.history import Situation
from tdformer.world.attention.dynamics import features_of
from tdformer.world.attention.smoothing import Smooth, adapted_head

_ROUNDS = 4
_KEYS = 100
_PAIRS = 500  # of runs in a round, times the root of the number of the action's columns
_BLOCKED_WEIGHT = 0.1  # of a pair whose better action lies beyond the band
_TRIALS = 100  # runs for each size of step
_PRELUDE = 24  # steps
_PUSHED_SHARE = 0.6  # of the runs

# These are in units of the world's `reach`.
_LARGEST_PUSH = 1.5
_JITTER = 0.2
_NUDGE = 0.25  # ε
_STEP_SIZES = torch.tensor([0, 0.05, 0.15, 0.5, 1.5], dtype=torch.float64)  # root-mean-square


def scattered(world: World, starts: Runs, correction: Correction | None) -> Runs:
    """Return where the runs stand after a while under a correction, with random pushes at the end.

    Real steps keep near the controller's usual path. A correction that was fitted only there may
    push the wrong way elsewhere, and so hold the plant far from where it should be.
    """
    count, reach, rng = len(starts), world.reach, world.rng
    pushes = _LARGEST_PUSH * reach * torch.from_numpy(rng.uniform(-1, 1, (count, len(reach))))
    first_push = torch.from_numpy(rng.uniform(0, _PRELUDE / _PUSHED_SHARE, (count, 1)))

    def pushed(situation: Situation, step: int) -> Tensor:
        jitter = _JITTER * reach * torch.from_numpy(rng.standard_normal(pushes.shape))
        return following(correction)(situation, step).where(step < first_push, pushes) + jitter

    _, runs = next(islice(world.steps(starts, pushed), _PRELUDE - 1, None))
    return runs


def improved_correction(
    world: World, pool: Runs, reading: Reading, earlier: Correction | None
) -> Correction:
    """Return a correction that goes on from an `earlier` one, after some rounds from the `pool`."""
    correction = None
    for _ in range(_ROUNDS):
        in_use = correction or earlier
        runs = pool.some(round(_PAIRS * len(world.reach) ** 0.5), world.rng)
        situation = world.situation_of(runs)
        advantages, row_weights = _advantages(world, runs, situation, in_use)
        if correction is None:
            correction = _opening(world, situation, reading, earlier, advantages)

        inputs = reading(situation)
        direction = Smooth.fit(correction.function.heads, inputs, advantages, row_weights)
        size = direction(inputs).square().mean().sqrt()
        unit_step = (direction.weights / size).nan_to_num(0, 0, 0) * world.reach
        correction = _best_along(world, pool.some(_TRIALS, world.rng), correction, unit_step)
    assert correction
    return correction


def _advantages(
    world: World, runs: Runs, situation: Situation, correction: Correction | None
) -> tuple[Tensor, Tensor]:
    """Return what raising each column of the first action gains, (N, k), and each row's weight.

    All columns are nudged at once, in random directions, so the others' effects average out.
    """
    suggested = situation.suggested
    assert suggested is not None
    low, high = (limit - suggested for limit in world.band.limits(suggested))
    planned = following(correction)(situation, 0).clamp(low, high)
    signs = torch.from_numpy(world.rng.choice([-1.0, 1.0], planned.shape))
    nudges = _NUDGE * world.reach * signs
    one, other = (planned + nudges).clamp(low, high), (planned - nudges).clamp(low, high)

    def nudged(situation: Situation, step: int) -> Tensor:
        return following(correction)(situation, step) if step else torch.cat([one, other])

    of_one, of_other = world.returns(runs, nudged, copies=2)
    gaps = (one - other) / world.reach
    advantages = ((of_one - of_other)[:, None] / gaps).nan_to_num(0, 0, 0)
    is_blocked = torch.where(advantages > 0, planned >= high, planned <= low)
    row_weights = 1 - (1 - _BLOCKED_WEIGHT) * is_blocked.double().mean(dim=1)
    return advantages * ~is_blocked, row_weights


def _opening(
    world: World,
    situation: Situation,
    reading: Reading,
    earlier: Correction | None,
    advantages: Tensor,
) -> Correction:
    """Return the earlier correction on new keys, whose metric suits the advantages too."""
    inputs = reading(situation)
    limit = 2 * world.band.deviation  # beyond the band, only the sign matters
    changes = following(earlier)(situation, 0).clamp(-limit, limit)
    targets = torch.cat([changes, advantages], dim=1)
    heads = adapted_head(inputs, targets, keys=_KEYS, rounds=1, rng=world.rng)
    return Correction(reading, Smooth.fit(heads, inputs, changes))


def _best_along(world: World, runs: Runs, correction: Correction, unit_step: Tensor) -> Correction:
    """Try each of the step sizes along a change of the weights, all in one rollout."""
    function = correction.function
    candidates = function.weights + _STEP_SIZES[:, None, None] * unit_step

    def each(situation: Situation, _: int) -> Tensor:
        features = features_of(function.heads, correction.reading(situation), torch.float64)
        return (features.view(len(candidates), len(runs), -1) @ candidates).flatten(0, 1)

    returns = world.returns(runs, each, copies=len(candidates))
    return correction.with_weights(candidates[returns.mean(dim=1).argmax()])
