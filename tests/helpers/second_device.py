"""A stand-in for a GPU. It computes on the CPU, and refuses to mix its tensors with the CPU's."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE, aten = torch.device("meta"), torch.ops.aten
_TAKE_CPU_INDICES = (aten.index.Tensor, aten.index_put_.default, aten._index_put_impl_.default)


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        layout = {"strides": inner.stride(), "storage_offset": inner.storage_offset()}
        tensor = cls._make_wrapper_subclass(
            cls, inner.shape, dtype=inner.dtype, device=DEVICE, **layout
        )
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        raise AssertionError("used outside SecondDevice")


class SecondDevice(TorchDispatchMode):
    """It counts the `operations` that ran there, and notes what `arrived` and what `left`, as
    shapes and types, and the size and device of each system that was `solved`."""

    def __init__(self):
        super().__init__()
        self.operations, self.arrived, self.left, self.solved = 0, [], [], []

    def __torch_dispatch__(self, function, types, args, kwargs=None):
        kwargs = kwargs or {}
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        there, target = any(isinstance(x, Elsewhere) for x in tensors), kwargs.get("device")
        if function.overloadpacket is aten.linalg_lu_factor_ex:
            self.solved.append((args[0].shape[-1], args[0].device))
        if function is aten._to_copy.default and target not in (None, args[0].device):
            (self.left if there else self.arrived).append((args[0].shape, args[0].dtype))
        if not there and target != DEVICE:
            return function(*args, **kwargs)
        if function in _TAKE_CPU_INDICES:
            # Torch makes a list into a tensor of the device's, which here would hold no numbers.
            assert not any(type(x) is torch.Tensor and x.is_meta for x in tensors), "a list index"
            tensors = [args[0], *args[2:3]]
        if there and function is not aten.copy_.default:
            strays = [x for x in tensors if not isinstance(x, Elsewhere) and x.dim()]
            assert not strays, f"{function} was given tensors on two devices"

        self.operations += 1
        plain, named = tree_map_only(Elsewhere, lambda x: x.inner, (args, kwargs))
        found = function(*plain, **named | ({"device": torch.device("cpu")} if target else {}))
        if target not in (None, DEVICE):
            return found
        if function._schema.is_mutable:
            outs = [kwargs[x.name] for x in function._schema.arguments if x.is_out] or args[:1]
            return tuple(outs) if len(outs) > 1 else outs[0]
        found = tree_map_only(torch.Tensor, Elsewhere, found)
        return return_and_correct_aliasing(function, args, kwargs, found)
