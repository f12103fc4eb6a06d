"""How much noise a closed form expects, where that depends on the state or the action."""

from dataclasses import replace

import torch
from torch import Tensor

from tdformer.settings.thresholds import LEAST_ERROR
from tdformer.world.learned.closed_form import ClosedForm, Scales, sizes_of
from tdformer.world.learned.material import Material
from tdformer.world.learned.model import LearnedModel
from tdformer.world.learned.ridge import Moments

_MOST_ROWS = 10_000
_FLOOR = 0.2  # of the mean error; the logarithm of a smaller one is mostly chance
_SCORING_STEPS = 2
_OUTLYING = 6  # scales
_LEAST_SHARE = 0.01  # of the variance of those logarithms, for the scale to vary at all


def with_scales(model: LearnedModel, material: Material) -> LearnedModel:
    """Regress the logarithm of each held-out error's size on the present inputs."""
    form, learned = model.moves.predictor, material.columns.learned
    assert isinstance(form, ClosedForm)
    rows = material.going_on[:: len(material.going_on) // _MOST_ROWS + 1]
    examples = material.examples(model.inputs, rows)
    located = form(examples.inputs)[examples.fold, torch.arange(len(rows)), : len(learned)]
    errors = (learned.standardised(*material.observations_at(rows)) - located).abs().double()
    logarithms = (errors + _FLOOR * errors.mean(dim=0).clamp(min=LEAST_ERROR)).log()

    features = sizes_of(examples.inputs[:, : model.inputs.present_width])

    def regressed(targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the weights, the constant's last, and the held-out mean squared error."""
        moments = Moments.of(features, targets, examples.fold, form.members, examples.weights)
        by_fold = moments.without_each_fold(moments.best_penalties())
        left = moments.held_out_squares(by_fold).sum(dim=0) / moments.gram[:, -1, -1].sum()
        return by_fold.mean(dim=0), left

    weights, left = regressed(logarithms)
    varies = left < (1 - _LEAST_SHARE) * logarithms.var(dim=0)
    if not varies.any():
        return model
    # The floor has flattened the slopes. Fisher scoring of the errors' likelihood undoes that.
    for _ in range(_SCORING_STEPS):
        log_scales = features @ weights[:-1] + weights[-1]
        surprises = (errors / log_scales.exp()).clamp(max=_OUTLYING) - 1
        weights = regressed(log_scales + surprises)[0]
    slopes = weights[:-1] * varies
    mean_errors = (errors / (features @ slopes).exp()).mean(dim=0)
    scales = Scales(slopes, mean_errors.clamp(min=1e-30).log())
    return replace(model, moves=replace(model.moves, predictor=replace(form, scales=scales)))
