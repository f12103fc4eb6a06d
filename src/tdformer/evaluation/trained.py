"""A pretrained model on a log."""

import copy
import os
from typing import Any

import numpy as np
import torch

from tdformer._messages import InputError, listed, option
from tdformer.evaluation.context import Context
from tdformer.evaluation.critics import ModelCritic
from tdformer.evaluation.layers import ATTENDED_TOKENS, Layers, transitions_of
from tdformer.evaluation.settings import Settings
from tdformer.logs.states import StateSchema
from tdformer.models.base import TDTransformer
from tdformer.models.softmax import SoftmaxTDTransformer
from tdformer.models.storing import load_models
from tdformer.td.convergence import diagonality


def trained_model(weights: Any, settings: Settings, schema: StateSchema) -> TDTransformer:
    """A float64 copy of the model that the user means, at the depth that they gave."""
    if isinstance(weights, str | os.PathLike):
        models = load_models(weights)
        if len(models) > 1 and settings.seed not in models:
            raise InputError(
                f"The checkpoint holds the seeds {listed(models)}. Pick one by {option('seed')}."
            )
        weights = models.get(settings.seed, next(iter(models.values())))
    if not isinstance(weights, TDTransformer):
        raise InputError(
            f"{option('weights')} is a {type(weights).__name__}. Give a checkpoint's path, or one "
            "of tdformer.models."
        )
    if settings.method not in ("auto", weights._kind):
        raise InputError(
            f"The weights are those of a {weights._kind} model. Leave out {option('method')}."
        )
    if any(schema.category_counts) or len(schema.names) > weights.state_dim:
        raise InputError(
            f"The model reads at most {weights.state_dim} numeric state columns, and the log has "
            f"{listed(schema.names)}. Choose among them with {option('state')}, or pretrain a "
            "model with more features."
        )
    model = copy.deepcopy(weights).to("cpu", torch.float64)
    if not model.shared and settings.depth not in (None, model.layers):
        raise InputError(
            f"Each of the model's {model.layers} layers has weights of its own. Leave out "
            f"{option('depth')}."
        )
    model.layers = settings.depth or model.layers
    return model


def run_model(model: TDTransformer, raw: Context, gamma: float, rng: np.random.Generator) -> Layers:
    sample = raw.sample(ATTENDED_TOKENS, rng)
    spare = model.state_dim - sample.states.shape[1]
    context = transitions_of(sample.with_states(torch.nn.functional.pad(sample.states, (0, spare))))
    margin = None
    if isinstance(model, SoftmaxTDTransformer) and model.masked:
        margin = min(
            float(diagonality(context.states, gamma, score=score).margin)
            for score in model._state_scores()
        )
    return Layers(ModelCritic(model, context), None, len(context.rewards), margin)
