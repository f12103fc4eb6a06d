"""Tasks whose true values can be computed or simulated."""

from tdformer.tasks.collecting import Collected, collect
from tdformer.tasks.families import BoyanChains, RandomMRPs
from tdformer.tasks.mrps import MRPs

__all__ = ["BoyanChains", "Collected", "MRPs", "RandomMRPs", "collect"]
