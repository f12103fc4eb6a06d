"""The device that a user asked for."""

import torch

from tdformer._messages import InputError, option, printable, quoted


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
