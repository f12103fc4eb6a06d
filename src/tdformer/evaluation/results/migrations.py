"""The way from each released layout of a saved file to the next.

A migration changes a file's description and tensors in place. Its numbers are those of the release
that wrote the file, and do not follow today's constants.
"""

import numpy as np
import torch
from torch import Tensor

from tdformer.logs.notes import Note
from tdformer.support.messages import Caveat
from tdformer.support.storage import Description, Tensors, prefixed


def _from_version_1(description: Description, tensors: Tensors) -> None:
    if description["critic"].startswith("tabular"):
        description |= {"critic": "tabular", "actions": description.get("actions")}
        tensors.setdefault("q", torch.zeros(0, dtype=torch.float64))
    description |= {"shared": 0.9, "trace": 0.0, "decay": 0.0}
    if sums := description.get("sums"):
        description |= sums["kernel"] or {}
        _sums_from_version_1(sums, tensors)


def _sums_from_version_1(sums: Description, tensors: Tensors) -> None:
    """Migrate what a result keeps for updates."""

    def take(name: str) -> Tensor:
        return tensors.pop(f"sums.{name}")

    census = sums.pop("census")
    notes = [Note("sentence", (text,)) for text in census["assumptions"]]
    notes += [Note.worded(Caveat(**caveat)) for caveat in census["warnings"]]
    sums |= census
    sums |= {"modulus": 2**14, "stretch": 1024, "notes": [note.describe() for note in notes]}

    # Errors become (units, kinds, means). Given start states had a mean of the first kind only.
    through_fit = take("errors.through_fit")
    errors = through_fit.new_zeros(len(through_fit), 3, through_fit.shape[1])
    errors[:, 0] = through_fit
    errors[:, 1, :2] = take("errors.terms")
    errors[:, 2, :2] = take("errors.episodes")[:, None]

    empty_range = [np.inf, -np.inf]
    new = {
        "ongoing": errors.new_tensor(census["ongoing"] or empty_range),
        "final": errors.new_tensor(census["final"] or empty_range),
        "states": torch.stack([take("low"), take("high")]),
        "errors": errors,
        "units": take("errors.units"),
        "functionals": torch.stack([take("starts"), take("tails")], dim=1),
        "used_stages": torch.isin(torch.arange(sums["stages"]), take("stages")),
    }
    if sums["kernel"]:
        new["gram"] = take("system") + tensors.get("sums.lookahead", 0)
    else:
        new["moves.action"] = torch.zeros_like(tensors["sums.moves.here"])
    tensors |= prefixed("sums.", new)


def _from_version_2(description: Description, tensors: Tensors) -> None:
    """Migrate a result from when TD was the only estimator."""
    result = description["result"]
    result["estimates"] = {"td": {key: result[key] for key in ("value", "interval")}}


def _without_warp(description: Description, tensors: Tensors) -> None:
    """Migrate a file that has no warp, so that every column stays scaled as it was."""
    tensors["warp.columns"] = torch.zeros(0, dtype=torch.int64)
    tensors["warp.knots"] = torch.zeros(0, 2, dtype=torch.float64)
    tensors["warp.whole"] = torch.zeros(0, dtype=torch.bool)


def _from_version_3(description: Description, tensors: Tensors) -> None:
    _without_warp(description, tensors)
    tensors["sums.surprises"] = torch.zeros(2, dtype=torch.float64)


def _with_one_head(description: Description, tensors: Tensors) -> None:
    """Migrate a kernel from when it had a single head."""
    if "metric" in tensors:
        ones = torch.ones(1, tensors["metric"].shape[1], dtype=torch.float64)
        tensors |= {"scales": ones, "mixture": ones[:, 0].clone()}
        tensors["sizes"] = torch.tensor([len(tensors["centres"])])


def _from_version_4(description: Description, tensors: Tensors) -> None:
    _with_one_head(description, tensors)
    if sums := description.get("sums"):
        sums |= {"time": float(sums["transitions"]), "timed": sums["transitions"]}
        tensors["sums.durations"] = torch.ones(2, dtype=torch.float64)


def _from_version_5(description: Description, tensors: Tensors) -> None:
    """Migrate a result of version 5. Its advantages are fitted already, so it needs no steps."""
    description["steps"] = None


def _policy_from_version_3(description: Description, tensors: Tensors) -> None:
    _with_one_head(description, tensors)
    description |= {"averaged": 1, "rule": None}


def _policy_from_version_4(description: Description, tensors: Tensors) -> None:
    """Migrate a policy of version 4, which has a critic and no network, and still acts by that."""


def _evaluator_from_version_1(description: Description, tensors: Tensors) -> None:
    """Migrate an evaluator that has networks without their scaling.

    They become the earlier networks of its models. A trainer takes those as they are if their
    held-out loss is still the stored one, which shows that they are fed as they were.
    """
    earlier = {}
    for name, (depth, loss) in description.pop("networks").items():
        layers = [{"tensor": f"networks.{name}.{i}"} for i in range(depth)]
        earlier[name] = {"class": "Ensemble", "fields": {"layers": layers, "loss": loss}}
    description["learned"] = {"models": {}, "loggers": {}, "earlier": earlier, "new_share": 0.0}
    if description["settings"]["history"] == 1:  # it was the default, and said nothing of lags
        description["settings"]["history"] = None


# Each format's migrations, from version 1 on.
OF_RESULTS = (_from_version_1, _from_version_2, _from_version_3, _from_version_4, _from_version_5)
OF_EVALUATORS = (_evaluator_from_version_1,)
OF_POLICIES = (_from_version_1, _without_warp, _policy_from_version_3, _policy_from_version_4)
