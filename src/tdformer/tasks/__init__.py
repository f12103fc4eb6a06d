"""Tasks whose true values can be computed or simulated."""

from tdformer.tasks.collecting import Collected, collect
from tdformer.tasks.families import BoyanChains, RandomMRPs
from tdformer.tasks.lessons import LoggedTasks
from tdformer.tasks.mrps import MRPs
from tdformer.tasks.synthetic.source import SyntheticProcesses

__all__ = [
    "BoyanChains",
    "Collected",
    "LoggedTasks",
    "MRPs",
    "RandomMRPs",
    "SyntheticProcesses",
    "collect",
]
