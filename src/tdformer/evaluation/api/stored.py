"""The layouts of saved results and policies, and the way from each released one to the next."""

from dataclasses import asdict, fields
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tdformer._hashing import Sketch
from tdformer._messages import Caveat
from tdformer._storage import Format
from tdformer.evaluation.checks.held_out import HeldOutFit
from tdformer.evaluation.core.errors import UnitSums
from tdformer.evaluation.core.survey import Counts, Rewards, Totals
from tdformer.evaluation.estimators import layers  # noqa: F401  it defines critics that files name
from tdformer.evaluation.estimators.estimate import Statistics
from tdformer.evaluation.features.base import Critic, Features, Tensors
from tdformer.logs.notes import Note
from tdformer.logs.states import StateSchema

Description = dict[str, Any]


def prefixed(prefix: str, tensors: Tensors) -> Tensors:
    return {prefix + name: tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Tensors) -> Tensors:
    return {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}


def store_critic(schema: StateSchema, critic: Critic) -> tuple[Description, Tensors]:
    description, tensors = critic.stored()
    return {"critic": critic.name} | description | schema.describe(), tensors


def restore_critic(description: Description, tensors: Tensors) -> tuple[StateSchema, Critic]:
    critic = Critic.called(description["critic"]).restored(description, tensors)
    return StateSchema.described(description), critic


def store_statistics(kept: Statistics) -> tuple[Description, Tensors]:
    totals, (features, tensors) = kept.totals, kept.features.stored()
    errors = dict(vars(kept.errors))
    description = {
        "features": {"name": kept.features.name} | features,
        "counts": {name: x for name, x in vars(totals.counts).items() if name != "groups"},
        "reward_ranges": asdict(totals.rewards),
        "stretches": totals.stretches,
        "notes": [note.describe() for note in totals.notes],
        "modulus": errors.pop("modulus"),
        "share": kept.share,
        "stretch": kept.stretch,
        "options": kept.options,
    }
    checks = [*asdict(kept.held_out).values(), kept.unsupported, kept.unfamiliar]
    tensors |= prefixed("errors.", errors) | ({} if kept.given is None else {"given": kept.given})
    return description, tensors | {
        "groups": torch.from_numpy(totals.counts.groups.lowest.view(np.int64)),
        "contents": torch.from_numpy(totals.contents.lowest.view(np.int64)),
        "low": totals.low,
        "high": totals.high,
        "checks": torch.tensor(checks, dtype=torch.float64),
    }


def restore_statistics(whole: Description, tensors: Tensors) -> Statistics:
    """What the features share with the critic is stored once, with the critic."""
    stored, own = whole["sums"], under("sums.", tensors)
    groups, contents = (Sketch(own[x].numpy().view(np.uint64)) for x in ("groups", "contents"))
    totals = Totals(
        Counts(**stored["counts"], groups=groups),
        Rewards(*(tuple(stored["reward_ranges"][each.name]) for each in fields(Rewards))),
        contents,
        stored["stretches"],
        own["low"],
        own["high"],
        tuple(map(Note.described, stored["notes"])),
    )
    kind, (*held_out, unsupported, unfamiliar) = stored["features"], own["checks"].tolist()
    return Statistics(
        Features.called(kind["name"]).restored(whole | kind, tensors | own),
        stored["share"],
        stored["stretch"],
        stored["options"],
        totals,
        UnitSums(stored["modulus"], **under("errors.", own)),
        HeldOutFit(*held_out),
        unsupported,
        unfamiliar,
        own.get("given"),
    )


def _critic_from_version_1(description: Description, tensors: Tensors) -> None:
    if description["critic"] == "kernel-q":
        description["shared"] = 0.9


def _result_from_version_1(description: Description, tensors: Tensors) -> None:
    _critic_from_version_1(description, tensors)
    if not (old := description.get("sums")):
        return

    def take(name: str) -> Tensor:
        return tensors.pop(f"sums.{name}")

    census = old["census"]
    notes = [Note("sentence", (text,)) for text in census["assumptions"]]
    notes += [Note.worded(Caveat(**caveat)) for caveat in census["warnings"]]
    counts = {name: census[name] for name in ("rows", "transitions", "episodes", "returns")}
    description["sums"] = {
        "features": {"name": description["critic"]} | (old["kernel"] or {}),
        "counts": counts | {"earned": old["earned"], "tail_weight": old["tail_weight"]},
        "reward_ranges": census,
        "stretches": old["stretches"],
        "notes": [note.describe() for note in notes],
        "modulus": 2**14,
        "share": old["share"],
        "stretch": 1024,
        "options": old["options"],
    }
    # Given start states had a column among the errors through the fit, and none in the others.
    through_fit, pad = tensors["sums.errors.through_fit"], torch.nn.functional.pad
    given = (0, through_fit.shape[1] - 2)
    new = {
        "functionals": torch.stack([take("starts"), take("tails")], dim=1),
        "used_stages": torch.zeros(old["stages"], dtype=torch.bool).index_fill(
            0, take("stages"), True
        ),
        "errors.terms": pad(take("errors.terms"), given),
        "errors.episodes": pad(take("errors.episodes")[:, None].expand(-1, 2), given),
    } | {f"errors.{name}": through_fit[:, :0] for name in ("lagged", "weight", "absolute_weight")}
    if old["kernel"]:
        new["gram"] = take("system") + tensors.get("sums.lookahead", 0)
    else:
        new["moves.action"] = torch.zeros_like(tensors["sums.moves.here"])
    tensors |= prefixed("sums.", new)


RESULT = Format("result", "`tdformer evaluate --save` or Result.save", (_result_from_version_1,))
POLICY = Format("policy", "`tdformer improve --save` or Policy.save", (_critic_from_version_1,))
