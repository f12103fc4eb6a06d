"""The layouts of saved results. `migrations.py` has the way from each released one to the next."""

import json
import os
from dataclasses import asdict, astuple
from pathlib import Path
from typing import ClassVar, Protocol, cast

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.infer.evidence import Evidence
from tdformer.evaluation.results import migrations
from tdformer.evaluation.results.layer_critics import ModelCritic, SoftmaxCritic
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
from tdformer.transitions.long_runs import Cutting
from tdformer.transitions.totals import Paid, Range, Totals, WeightSums
from tdformer.values.critics import KINDS
from tdformer.values.critics.base import Critic, Features
from tdformer.values.held_out import SampleChecks

# The fields of `Totals`, by how they are stored.
_COUNTS = (
    "rows",
    "transitions",
    "episodes",
    "stretches",
    "time",
    "timed",
    "returns",
    "earned",
    "tail_weight",
)
_SKETCHES = ("groups", "contents")
_RANGES = ("ongoing", "final", "states", "durations")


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
    description, tensors = _store_totals(kept.totals)
    description["share"] = kept.share
    description["stretch"] = kept.stretch
    description["weight_unit"] = kept.weight_unit
    description["cutting"] = kept.cutting and astuple(kept.cutting)
    description["runs"] = kept.runs
    description["modulus"] = kept.errors[0].modulus
    tensors["units"] = kept.errors[0].units
    tensors["checks"] = torch.tensor(astuple(kept.checks), dtype=torch.float64)
    for amount, (errors, surprises) in enumerate(zip(kept.errors, kept.surprises, strict=True)):
        own = {"errors": errors.sums, "surprises": _ends(surprises)}
        tensors |= prefixed(_prefix_of(amount), own)
    if kept.given is not None:
        tensors["given"] = kept.given
    return description, tensors


def restore_statistics(stored: Description, tensors: Tensors, critic: Critic) -> Statistics:
    totals = _restore_totals(stored, tensors)
    amounts = len(totals.paid) or 1
    by_amount = [under(_prefix_of(amount), tensors) for amount in range(amounts)]
    return Statistics(
        features=cast(Features, critic),
        share=stored["share"],
        stretch=stored["stretch"],
        totals=totals,
        errors=[UnitSums(stored["modulus"], tensors["units"], own["errors"]) for own in by_amount],
        checks=SampleChecks(*tensors["checks"].tolist()),
        surprises=[_range(own["surprises"]) for own in by_amount],
        given=tensors.get("given"),
        weight_unit=stored.get("weight_unit"),
        cutting=Cutting(*stored["cutting"]) if stored.get("cutting") else None,
        runs=stored.get("runs", 0),
    )


def _store_totals(totals: Totals) -> tuple[Description, Tensors]:
    description = {name: getattr(totals, name) for name in _COUNTS}
    description["weights"] = astuple(totals.weights)
    description["notes"] = [note.describe() for note in joined(totals.notes)]
    description["paid"] = [(paid.returns, paid.earned) for paid in totals.paid]

    tensors = {name: _ends(getattr(totals, name)) for name in _RANGES}
    for name in _SKETCHES:
        tensors[name] = torch.from_numpy(getattr(totals, name).lowest.view(np.int64))
    for amount, paid in enumerate(totals.paid):
        ranges = [_ends(paid.ongoing), _ends(paid.final), _ends(paid.known)]
        tensors[f"{_prefix_of(amount)}paid"] = torch.stack(ranges)
    return description, tensors


def _restore_totals(stored: Description, tensors: Tensors) -> Totals:
    fields = {name: stored[name] for name in _COUNTS}
    fields |= {name: Sketch(tensors[name].numpy().view(np.uint64)) for name in _SKETCHES}
    fields |= {name: _range(tensors[name]) for name in _RANGES}

    # A file without sums of weights is of a log in which each row counts once.
    unweighted = stored["episodes"], stored["episodes"], stored["transitions"]
    episodes, squares, transitions = stored.get("weights", unweighted)
    paid = Each()
    for amount, (returns, earned) in enumerate(stored.get("paid", ())):
        ongoing, final, known = map(_range, tensors[f"{_prefix_of(amount)}paid"])
        paid.append(Paid(returns=returns, earned=earned, ongoing=ongoing, final=final, known=known))
    return Totals(
        **fields,
        notes=tuple(map(Note.described, stored["notes"])),
        weights=WeightSums(episodes=episodes, squares=squares, transitions=transitions),
        paid=paid,
    )


def _ends(found: Range) -> Tensor:
    return torch.stack([found.low, found.high])


def _range(ends: Tensor) -> Range:
    low, high = ends
    return Range(low, high)


def _prefix_of(amount: int) -> str:
    """Return the prefix of that amount's tensors. The reward's have none."""
    return f"outcome {amount}." if amount else ""


def store_evidence(every: list[Evidence]) -> tuple[Description, Tensors]:
    """The ends of its ranges are tensors, since JSON has no infinity."""
    descriptions = []
    tensors = Tensors()
    for index, evidence in enumerate(every):
        descriptions.append(
            {
                "value": evidence.value,
                "uncovered": evidence.uncovered,
                "groups": evidence.groups,
                "caveats": [asdict(caveat) for caveat in evidence.caveats],
                "is_imagined": evidence.distribution.is_imagined,
            }
        )
        arrays = evidence.distribution.arrays()
        arrays["ends"] = np.array([evidence.sides, evidence.bounds, evidence.own_range], float)
        tensors |= {f"returns.{index}.{name}": torch.tensor(x) for name, x in arrays.items()}
    return {"returns": descriptions}, tensors


def restore_evidence(description: Description, tensors: Tensors) -> list[Evidence]:
    every = []
    for index, stored in enumerate(description.get("returns", ())):
        own = under(f"returns.{index}.", tensors)
        sides, bounds, own_range = own.pop("ends").tolist()
        arrays: Description = {name: tensor.numpy() for name, tensor in own.items()}
        evidence = Evidence(
            distribution=Distribution(**arrays, is_imagined=stored["is_imagined"]),
            value=stored["value"],
            sides=sides,
            uncovered=stored["uncovered"],
            caveats=[Caveat(**caveat) for caveat in stored["caveats"]],
            groups=stored["groups"],
            bounds=bounds,
            own_range=own_range,
        )
        every.append(evidence)
    return every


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


RESULT = Format("result", "`tdformer evaluate --save` or Result.save", migrations.OF_RESULTS)
EVALUATOR = Format("evaluator", "`tdformer fit --save` or Evaluator.save", migrations.OF_EVALUATORS)
POLICY = Format("policy", "`tdformer improve --save` or Policy.save", migrations.OF_POLICIES)
