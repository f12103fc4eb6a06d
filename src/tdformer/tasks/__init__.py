"""Tasks whose true values can be computed or simulated."""

from tdformer.tasks.collecting import Collected, collect
from tdformer.tasks.control import Bandits, Darkroom, RandomMDPs
from tdformer.tasks.families import BoyanChains, RandomMRPs
from tdformer.tasks.lessons import LoggedTasks
from tdformer.tasks.mdps import MDPs
from tdformer.tasks.mrps import MRPs
from tdformer.tasks.synthetic.source import SyntheticProcesses

__all__ = [
    "Bandits",
    "BoyanChains",
    "Collected",
    "Darkroom",
    "LoggedTasks",
    "MDPs",
    "MRPs",
    "RandomMDPs",
    "RandomMRPs",
    "SyntheticProcesses",
    "collect",
]
