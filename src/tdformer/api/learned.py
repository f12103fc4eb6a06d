"""The trained parts of an evaluator, as its file holds them."""

from collections.abc import Mapping

import torch

from tdformer.evaluation.fit.learning import Learning
from tdformer.evaluation.fit.propensities import FittedLogger
from tdformer.networks.ensemble import Ensemble
from tdformer.support.devices import moved
from tdformer.support.records import flattened, rebuilt
from tdformer.support.storage import Description, Tensors
from tdformer.world.learned.storing import MODEL_CLASSES


def store_learning(learning: Learning) -> tuple[Description, Tensors]:
    """Earlier networks are kept only until a model has taken their place."""
    trained = learning.trained()
    unused = {name: x for name, x in learning.earlier.items() if name not in trained}
    groups: dict[str, Mapping[str, object]] = {
        "models": learning.models,
        "loggers": learning.loggers,
        "earlier": unused,
    }
    tensors = Tensors()
    description = {
        group: {key: flattened(x, f"{group}.{key}", tensors) for key, x in members.items()}
        for group, members in groups.items()
    }
    return description | {"new_share": learning.new_share}, tensors


def restore_learning(description: Description, tensors: Tensors, device: torch.device) -> Learning:
    """The models' networks go to the device, and all else stays on the CPU."""
    classes = (*MODEL_CLASSES, FittedLogger)
    models, loggers, earlier = (
        {key: rebuilt(x, tensors, classes) for key, x in description[group].items()}
        for group in ("models", "loggers", "earlier")
    )
    return Learning(
        models={key: moved(model, device, only=Ensemble) for key, model in models.items()},
        loggers=loggers,
        earlier=earlier,
        new_share=description["new_share"],
    )
