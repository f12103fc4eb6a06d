"""The spaces in which values are fitted. `base` says what a kind must provide."""

from tdformer.evaluation.features.action_kernel import ActionKernel
from tdformer.evaluation.features.base import Features
from tdformer.evaluation.features.kernel import Kernel
from tdformer.evaluation.features.table import Table

# The first that suits a log is used.
KINDS: tuple[type[Features], ...] = (Table, Kernel, ActionKernel)
