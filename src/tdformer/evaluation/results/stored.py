"""The layouts of saved files, and the way from each released one to the next."""

import json
import os
from dataclasses import asdict, astuple
from pathlib import Path
from typing import ClassVar, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.infer.risk import Evidence
from tdformer.evaluation.results.layers import ModelCritic, SoftmaxCritic
from tdformer.evaluation.scores import Distribution
from tdformer.evaluation.valuation import Statistics
from tdformer.logs.columns.states import StateSchema
from tdformer.logs.notes import Note, joined
from tdformer.support.files import existing_file, stored_metadata
from tdformer.support.hashing import Sketch
from tdformer.support.messages import Caveat
from tdformer.support.parallel import Each
from tdformer.support.storage import Description, Format, Tensors, prefixed, under
from tdformer.transitions.batch import UnitSums
from tdformer.transitions.totals import Paid, Range, Totals, WeightSums
from tdformer.values.critics import KINDS
from tdformer.values.critics.base import Critic, Features
from tdformer.values.held_out import SampleChecks

_COUNTS = ["rows", "transitions", "episodes", "stretches", "time", "timed"]
_COUNTS += ["returns", "earned", "tail_weight"]
_SKETCHES, _RANGES = ("groups", "contents"), ("ongoing", "final", "states", "durations")


class _Storable(Protocol):
    name: ClassVar[str]

    def stored(self) -> tuple[Description, Tensors]: ...


def store_critic(schema: StateSchema, critic: _Storable) -> tuple[Description, Tensors]:
    description, tensors = critic.stored()
    return {"critic": critic.name} | description | schema.describe(), tensors


def restore_critic(description: Description, tensors: Tensors) -> tuple[StateSchema, Critic]:
    kinds: list[type[Critic]] = [*KINDS, SoftmaxCritic, ModelCritic]
    kind = next(kind for kind in kinds if kind.name == description["critic"])
    return StateSchema.described(description), kind.restored(description, tensors)


def store_statistics(kept: Statistics) -> tuple[Description, Tensors]:
    """Return the statistics as they are stored, but for the features, which are the critic."""
    totals = vars(kept.totals)
    description = {name: totals[name] for name in _COUNTS}
    description |= {"share": kept.share, "stretch": kept.stretch}
    description |= {"weights": astuple(kept.totals.weights), "weight_unit": kept.weight_unit}
    description |= {"notes": [note.describe() for note in joined(kept.totals.notes)]}
    tensors = {name: torch.from_numpy(totals[name].lowest.view(np.int64)) for name in _SKETCHES}
    tensors |= {name: _ends(totals[name]) for name in _RANGES}
    tensors |= {"units": kept.errors[0].units}
    tensors |= {"checks": torch.tensor(astuple(kept.checks), dtype=torch.float64)}
    for amount, (errors, surprises) in enumerate(zip(kept.errors, kept.surprises, strict=True)):
        own = {"errors": errors.sums, "surprises": _ends(surprises)}
        tensors |= prefixed(_of_amount(amount), own)
    description["paid"] = [(x.returns, x.earned) for x in kept.totals.paid]
    for amount, paid in enumerate(kept.totals.paid):
        ranges = paid.ongoing, paid.final, paid.known
        tensors[f"{_of_amount(amount)}paid"] = torch.stack(list(map(_ends, ranges)))
    tensors |= {} if kept.given is None else {"given": kept.given}
    return description | {"modulus": kept.errors[0].modulus}, tensors


def _ends(found: Range) -> Tensor:
    return torch.stack([found.low, found.high])


def _of_amount(amount: int) -> str:
    """Return the prefix of that amount's tensors. The reward's have none."""
    return f"outcome {amount}." * bool(amount)


def restore_statistics(stored: Description, tensors: Tensors, critic: Critic) -> Statistics:
    parts = {name: stored[name] for name in _COUNTS}
    parts |= {name: Sketch(tensors[name].numpy().view(np.uint64)) for name in _SKETCHES}
    parts |= {name: Range(*tensors[name]) for name in _RANGES}
    counts = stored["episodes"], stored["episodes"], stored["transitions"]
    parts["weights"] = WeightSums(*stored.get("weights", counts))
    paid = Each(
        Paid(returns, earned, *(Range(*x) for x in tensors[f"{_of_amount(amount)}paid"]))
        for amount, (returns, earned) in enumerate(stored.get("paid", ()))
    )
    totals = Totals(**parts, notes=tuple(map(Note.described, stored["notes"])), paid=paid)
    each = [under(_of_amount(amount), tensors) for amount in range(len(paid) or 1)]
    errors = [UnitSums(stored["modulus"], tensors["units"], x["errors"]) for x in each]
    features = cast(Features, critic)
    checks = SampleChecks(*tensors["checks"].tolist())
    choices = stored["share"], stored["stretch"]
    surprises = [Range(*x["surprises"]) for x in each]
    optional = tensors.get("given"), stored.get("weight_unit")
    return Statistics(features, *choices, totals, errors, checks, surprises, *optional)


def store_evidence(every: list[Evidence]) -> tuple[Description, Tensors]:
    """The ends of its ranges are tensors, since JSON has no infinity."""
    described = []
    tensors = Tensors()
    for i, known in enumerate(every):
        own = {name: getattr(known, name) for name in ("value", "uncovered", "groups")}
        own |= {"caveats": list(map(asdict, known.caveats))}
        described.append(own | {"is_imagined": known.distribution.is_imagined})
        arrays = known.distribution.arrays()
        arrays["ends"] = np.array([known.sides, known.bounds, known.own_range], float)
        tensors |= {f"returns.{i}.{name}": torch.tensor(x) for name, x in arrays.items()}
    return {"returns": described}, tensors


def restore_evidence(description: Description, tensors: Tensors) -> list[Evidence]:
    found = []
    for i, own in enumerate(description.get("returns", ())):
        arrays: Description = {k: x.numpy() for k, x in under(f"returns.{i}.", tensors).items()}
        own["sides"], own["bounds"], own["own_range"] = arrays.pop("ends").tolist()
        own["caveats"] = [Caveat(**x) for x in own["caveats"]]
        found.append(Evidence(Distribution(**arrays, is_imagined=own.pop("is_imagined")), **own))
    return found


def store_sources(files: tuple[Path, ...], target: Path) -> Description:
    """Name a fit's logs from its own folder, so that the names hold when both are moved."""
    folder = target.parent
    on_this_drive = dict.fromkeys(file for file in files if file.anchor == folder.anchor)
    return {"sources": [os.path.relpath(file, folder) for file in on_this_drive]}


def sources_of(path: str | os.PathLike[str]) -> tuple[Path, ...]:
    """Return the logs that a saved fit was made from, if they are still there."""
    file = existing_file(path).resolve()
    names = json.loads(stored_metadata(file)["description"]).get("sources", ())
    places = [(file.parent / name).resolve() for name in names]
    return tuple(place for place in places if place.exists())


def _from_version_1(description: Description, tensors: Tensors) -> None:
    old = description.get("sums")
    name = description["critic"]
    if name.startswith("tabular"):
        description |= {"critic": "tabular", "actions": description.get("actions")}
        tensors.setdefault("q", torch.zeros(0, dtype=torch.float64))
    description |= {"shared": 0.9, "trace": 0.0, "decay": 0.0} | ((old and old["kernel"]) or {})
    if not old:
        return

    def take(name: str) -> Tensor:
        return tensors.pop(f"sums.{name}")

    census = old.pop("census")
    notes = [Note("sentence", (text,)) for text in census["assumptions"]]
    notes += [Note.worded(Caveat(**caveat)) for caveat in census["warnings"]]
    old |= census | {"modulus": 2**14, "stretch": 1024, "notes": [x.describe() for x in notes]}
    # Given start states had a column among the errors through the fit, and none in the others.
    errors = take("errors.through_fit")[:, None].repeat(1, 3, 1)
    errors[:, 1:] = 0
    errors[:, 1, :2] = take("errors.terms")
    errors[:, 2, :2] = take("errors.episodes")[:, None]
    new = {x: errors.new_tensor(census[x] or [np.inf, -np.inf]) for x in ("ongoing", "final")}
    new |= {"states": torch.stack([take("low"), take("high")])}
    new |= {"errors": errors, "units": take("errors.units")}
    new |= {"functionals": torch.stack([take("starts"), take("tails")], dim=1)}
    new |= {"used_stages": torch.isin(torch.arange(old["stages"]), take("stages"))}
    if old["kernel"]:
        new["gram"] = take("system") + tensors.get("sums.lookahead", 0)
    else:
        new["moves.action"] = torch.zeros_like(tensors["sums.moves.here"])
    tensors |= {f"sums.{name}": x for name, x in new.items()}


def _from_version_2(description: Description, tensors: Tensors) -> None:
    result = description["result"]
    result["estimates"] = {"td": {key: result[key] for key in ("value", "interval")}}


def _without_warp(description: Description, tensors: Tensors) -> None:
    """Migrate a file that has no warp, so that every column stays scaled as it was."""
    none = torch.zeros(0, 2, dtype=torch.float64)
    tensors |= {"warp.columns": none[:, 0].long(), "warp.knots": none, "warp.whole": none[:, 0] > 0}


def _from_version_3(description: Description, tensors: Tensors) -> None:
    _without_warp(description, tensors)
    tensors["sums.surprises"] = torch.zeros(2, dtype=torch.float64)


def _with_one_head(description: Description, tensors: Tensors) -> None:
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


RESULT = Format(
    "result",
    "`tdformer evaluate --save` or Result.save",
    (_from_version_1, _from_version_2, _from_version_3, _from_version_4, _from_version_5),
)
EVALUATOR = Format(
    "evaluator", "`tdformer fit --save` or Evaluator.save", (_evaluator_from_version_1,)
)
POLICY = Format(
    "policy",
    "`tdformer improve --save` or Policy.save",
    (_from_version_1, _without_warp, _policy_from_version_3, _policy_from_version_4),
)
