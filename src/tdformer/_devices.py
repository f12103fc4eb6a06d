"""The device that a user asked for."""

import torch

from tdformer._messages import InputError, option, printable, quoted

CPU = torch.device("cpu")


def usable_device(name: str | torch.device, dtype: torch.dtype) -> torch.device:
    try:
        probe = torch.zeros(1, dtype=dtype, device=name)
        probe.item()
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        cause = printable(str(error).split("\n")[0][:120])
        raise InputError(
            f"{option('device')} {quoted(name)} cannot be used here ({cause}). Give 'cpu', or a "
            "GPU that this build of torch supports, such as 'cuda'."
        ) from error
    return probe.device


def add_product(
    total: torch.Tensor, left: torch.Tensor, right: torch.Tensor, device: torch.device
) -> None:
    """total += leftᵀ right, with the product taken on the device."""
    if device == total.device:
        total.addmm_(left.T, right)
    else:
        total += (left.to(device).T @ right.to(device)).to(total.device)
