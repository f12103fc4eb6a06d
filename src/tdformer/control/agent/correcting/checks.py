"""What must hold before a correction is used on the real plant."""

from dataclasses import replace

import torch

from tdformer.control.agent.correcting.correction import Correction, Reading
from tdformer.control.agent.correcting.imagining import Runs, World, following
from tdformer.control.agent.experience import Experience

_LEAST_EXCITATION = 2.0  # the dither times the root of the steps, in units of the world's `reach`
_RUNS = 100
_MOST_ASTRAY = 0.2  # of the runs
_SURE = 2.0  # standard errors, by which a correction must beat the baseline
_FEW_STEPS = 1000  # with fewer, it must convince a sceptical model too


def is_excited(world: World, starts: Runs, reading: Reading) -> bool:
    """Tell whether the real actions vary given the situation. Only that shows their effect."""
    situation = world.situation_of(starts)
    inputs = reading.scaled_for(situation).standardised(situation)
    actions = world.material.steps.actions[starts.state.line]
    actions = actions - actions.mean(dim=0)
    explained = inputs @ torch.linalg.lstsq(inputs, actions, driver="gelsd").solution
    excitation = (actions - explained).std(dim=0) * len(world.material.steps) ** 0.5
    return bool((excitation >= _LEAST_EXCITATION * world.reach).all())


def is_stable(world: World, starts: Runs, in_use: Correction | None) -> bool:
    """Tell whether the model keeps within range, under the baseline or the correction in use."""
    runs = starts.some(_RUNS, world.rng)
    return any(world.share_astray(runs, following(x)) <= _MOST_ASTRAY for x in (None, in_use))


def beats_baseline(world: World, experience: Experience, correction: Correction) -> bool:
    if not _surely_gains(world, experience, correction):
        return False
    if len(world.material.steps) >= _FEW_STEPS:
        return True
    sceptical = replace(world, model=world.model.sceptical(world.material, world.rng))
    return _surely_gains(sceptical, experience, correction)


def _surely_gains(world: World, experience: Experience, correction: Correction) -> bool:
    """Each member of the model lacks one fold of the steps, so their spread gives a jackknife."""
    members = world.model.members
    runs = world.real_starts(experience, _RUNS, correction.reading.window).under_each(members)
    is_corrected = torch.arange(2 * len(runs))[:, None] < len(runs)
    corrected, plain = world.returns(runs, lambda x, _: correction(x) * is_corrected, copies=2)
    gains = (corrected - plain).view(members, -1)
    variance_of_runs = gains.mean(dim=0).var() / _RUNS
    variance_of_model = (members - 1) * gains.mean(dim=1).var(correction=0)
    return bool(gains.mean() > _SURE * (variance_of_runs + variance_of_model).sqrt())
