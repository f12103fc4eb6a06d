"""Value functions that are linear in some features. `base` says what a kind must provide."""

from tdformer.values.critics.action_kernel import ActionKernel
from tdformer.values.critics.base import Features
from tdformer.values.critics.kernel import Kernel
from tdformer.values.critics.table import Table

# The first that suits a log is used.
KINDS: tuple[type[Features], ...] = (Table, Kernel, ActionKernel)
