"""Multi-task TD pretraining, with any number of seeds as one batch."""

from tdformer.pretraining.recipe import Recipe
from tdformer.pretraining.training import Pretrained, pretrain

__all__ = ["Pretrained", "Recipe", "pretrain"]
