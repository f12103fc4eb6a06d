"""Multi-task pretraining with any number of seeds, and what a model has learned from it."""

from tdformer.pretraining.likeness import Match, closest_algorithms
from tdformer.pretraining.playing import Played, play
from tdformer.pretraining.recipe import Recipe
from tdformer.pretraining.training import Pretrained, pretrain

__all__ = ["Match", "Played", "Pretrained", "Recipe", "closest_algorithms", "play", "pretrain"]
