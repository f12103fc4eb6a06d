"""Value functions that are linear in some features. `base` says what a kind must provide."""

from tdformer.evaluation.critics.action_kernel import ActionKernel
from tdformer.evaluation.critics.base import Features
from tdformer.evaluation.critics.kernel import Kernel
from tdformer.evaluation.critics.table import Table

# The first that suits a log is used.
KINDS: tuple[type[Features], ...] = (Table, Kernel, ActionKernel)
