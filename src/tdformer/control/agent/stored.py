"""The layout of an agent's file."""

import torch

from tdformer.support.storage import Description, Format, Tensors


def _from_version_1(description: Description, tensors: Tensors) -> None:
    """Those agents had no baseline and nothing unsafe, and read no earlier steps."""
    description["guard"] = {"baseline": False, "max_deviation": None, "unsafe": False}
    description["unsafe_steps"] = 0
    learner = description["learner"]
    if "read" not in learner:  # it is a table
        return
    plans = [name for name, steps in learner["read"].items() if steps]
    learner["read"]["window"] = 0
    learner |= {"windows": dict.fromkeys(plans, ()), "window": (), "baseline_wins": False}
    for name in plans:
        tensors[f"learner.{name}.penalty"] = torch.zeros(())


AGENT = Format("agent", "`tdformer learn --save` or Agent.save", migrations=(_from_version_1,))
