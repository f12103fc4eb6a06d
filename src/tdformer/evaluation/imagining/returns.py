"""From the record of a policy's rollouts to its returns, and to how far those can be trusted."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from tdformer.evaluation.imagining.recording import Record
from tdformer.evaluation.imagining.runs import Blocks, Runs
from tdformer.evaluation.imagining.tracks import tracks_of
from tdformer.evaluation.scores import beyond_chance
from tdformer.logs.columns import Flags, Floats, Integers
from tdformer.settings.arguments import Settings
from tdformer.td.context import Context
from tdformer.world.base import ALL_MEMBERS
from tdformer.world.tracks import Tracks

_WINDOW = 40  # imagined tokens in a row; long beside their trace
_WINDOW_STREAM = 13


@dataclass(frozen=True, eq=False, kw_only=True)
class Payoffs:
    """Payoffs are what it takes to play the mean's runs again, with their noise drawn.

    Each array has an entry for each step of each of those runs, in order of step.

    Attributes:
        run: its place among those runs.
        ongoing, final: the mean reward if the episode goes on, and if it terminates.
        stands_for: the discounted number of steps whose rewards are taken to be the same.
    """

    step: Integers
    run: Integers
    ongoing: Floats
    final: Floats
    ending: Floats
    discount: Floats
    stands_for: Floats


@dataclass(frozen=True, eq=False, kw_only=True)
class ImaginedTokens:
    """These are some of the imagined transitions, as a context for TD.

    Attributes:
        amounts: what each paid, (tokens, amounts).
        visits: each one's part in the policy's expected discounted number of steps.
    """

    context: Context
    amounts: Tensor
    visits: Tensor


@dataclass(frozen=True, eq=False, kw_only=True)
class Imagined:
    """This is what came of one policy's rollouts. Returns have a column for each amount.

    Attributes:
        returns: those of the runs that followed the members' mean.
        origins: the place of each one's start among the start states.
        members: how far each member's own mean return is from that of all, (members, amounts).
        averaging: how far that is from the return under their mean, (amounts,).
        uncovered: the share of the value that rests on steps which the model cannot vouch for.
    """

    returns: Floats
    origins: Integers
    members: Floats
    averaging: list[float]
    uncovered: float
    payoffs: Payoffs
    tokens: ImaginedTokens
    tracks: Tracks


@dataclass(frozen=True, eq=False)
class Ledger:
    """A ledger discounts a record of runs in `blocks`.

    A *group* is the runs that follow one member, or last those that follow the mean. A group's
    value is the sum over steps of the mean that its remaining runs are paid there.
    """

    record: Record
    runs: Runs
    blocks: Blocks
    settings: Settings

    def imagined(self, strange_disagreement: float, width: int) -> Imagined:
        """Steps at which the members disagree more than that are not covered.

        An observation has that `width`.
        """
        is_mean = self.runs.member == ALL_MEMBERS
        is_strange = self.record.disagreement > strange_disagreement
        strange = float(self._visits[is_strange].sum() / self._visits.sum())
        return Imagined(
            returns=self._values[-1] + self._errors[is_mean] * is_mean.sum(),
            origins=self.runs.origin[is_mean],
            members=self._member_gaps(),
            averaging=self._averaging(),
            uncovered=min(max(self._chance_of_leaving(), strange), 1.0),
            payoffs=self._payoffs(),
            tokens=self._tokens(),
            tracks=tracks_of(self.record, self.runs, width),
        )

    @cached_property
    def _group(self) -> Integers:
        member = self.runs.member
        return np.where(member == ALL_MEMBERS, self.blocks.members, member)

    @cached_property
    def _shares(self) -> Floats:
        """Return the share of one run in its group's mean at each step, (steps, groups)."""
        in_block = np.append(np.ones(self.blocks.members), self.blocks.mean_runs)
        return 1 / np.outer(self.blocks.carried, in_block)

    @cached_property
    def _weights(self) -> Floats:
        """Return how much each row of the record counts in its group's value."""
        record = self.record
        shares = self._shares[record.step, self._group[record.run]]
        return record.alive * self.blocks.timeline.discounts[record.step] * shares

    @cached_property
    def _follows_mean(self) -> Flags:
        follows_mean: Flags = self.runs.member[self.record.run] == ALL_MEMBERS
        return follows_mean

    @cached_property
    def _visits(self) -> Floats:
        return self._weights * self._follows_mean

    @cached_property
    def _stands_for(self) -> Floats:
        """Return each step's worth. A constant hazard shortens what the last one stands for."""
        step = self.record.step
        worths = self.blocks.timeline.worths
        endings = np.bincount(step, self.record.ending, len(worths))
        hazards = endings / np.bincount(step, minlength=len(worths)).clip(min=1)
        stands_for: Floats = 1 / (1 / worths + (1 - 1 / worths) * hazards)
        return stands_for

    @cached_property
    def _paid(self) -> Floats:
        """Return each row's part in its group's value, (rows, amounts)."""
        record = self.record
        paid: Floats = (self._weights * self._stands_for[record.step])[:, None] * record.amounts
        return paid

    @cached_property
    def _means(self) -> Floats:
        """Return each step's part in each group's value, (steps, groups, amounts)."""
        steps, groups = self._shares.shape
        cell = self.record.step * groups + self._group[self.record.run]
        return _summed(cell, self._paid, steps * groups).reshape(steps, groups, -1)

    @cached_property
    def _values(self) -> Floats:
        values: Floats = self._means.sum(axis=0)
        return values

    @cached_property
    def _errors(self) -> Floats:
        """Return how far each run moves its group's value, (runs, amounts).

        That is what it was paid, less what an average run of its lifetime was.
        """
        usual_so_far = (self._means * self._shares[..., None]).cumsum(axis=0)
        usual = usual_so_far[self.runs.lifetime - 1, self._group]
        errors: Floats = _summed(self.record.run, self._paid, len(self.runs)) - usual
        return errors

    @cached_property
    def _member_errors(self) -> Floats:
        """Return the errors of the members' runs, (blocks, members, amounts)."""
        own = self._errors[self.runs.member != ALL_MEMBERS]
        return np.reshape(own, (self.blocks.count, self.blocks.members, -1))

    def _member_gaps(self) -> Floats:
        """Members have few runs each, so only what differs beyond chance is theirs."""
        gaps = self._values[:-1] - self._values[:-1].mean(axis=0)
        errors = self._member_errors
        by_chance = np.square(errors - errors.mean(axis=1, keepdims=True)).sum(axis=(0, 1))
        squares = np.square(gaps).sum(axis=0)
        real = (squares - by_chance).clip(min=0) / np.where(squares > 0, squares, 1)
        shrunk: Floats = gaps * np.sqrt(real)
        return shrunk

    def _averaging(self) -> list[float]:
        gaps = self._values[:-1].mean(axis=0) - self._values[-1]
        of_mean = np.linalg.norm(self._errors[self.runs.member == ALL_MEMBERS], axis=0)
        of_members = np.linalg.norm(self._member_errors, axis=(0, 1)) / self.blocks.members
        noises = np.hypot(of_mean, of_members)
        return [math.copysign(beyond_chance(x, y), x) for x, y in zip(gaps, noises, strict=True)]

    def _chance_of_leaving(self) -> float:
        """Return the discounted chance of going far out of the log's range, or on for too long."""
        record = self.record
        timeline = self.blocks.timeline
        is_cut_short = timeline.is_cut_short & (record.step == len(timeline) - 1)
        leaving = np.flatnonzero(record.left_range | is_cut_short)
        first = leaving[np.unique(record.run[leaving], return_index=True)[1]]
        return self.settings.gamma * float(self._visits[first] @ (1 - record.ending[first]))

    def _payoffs(self) -> Payoffs:
        rows = self._follows_mean
        step = self.record.step[rows]
        place = (self.runs.member == ALL_MEMBERS).cumsum() - 1
        return Payoffs(
            step=step,
            run=place[self.record.run[rows]],
            ongoing=self.record.ongoing[rows, 0],
            final=self.record.final[rows, 0],
            ending=self.record.ending[rows],
            discount=self.blocks.timeline.discounts[step],
            stands_for=self._stands_for[step],
        )

    def _tokens(self) -> ImaginedTokens:
        """Take random windows of the mean's runs."""
        of_mean = np.flatnonzero(self._follows_mean)
        in_order = of_mean[self.record.run[of_mean].argsort(kind="stable")]
        window = np.arange(len(in_order)) // _WINDOW
        rank = self.settings.rng(_WINDOW_STREAM).permutation(window[-1] + 1)[window]
        rows = in_order[rank < self.settings.tuning.imagined_tokens // _WINDOW]

        tokens = self.record[rows]
        is_followed = (np.roll(tokens.run, -1) == tokens.run) & (
            np.roll(tokens.step, -1) == tokens.step + 1
        )
        is_source = is_followed | (tokens.going_on == 0)
        amounts = torch.from_numpy(tokens.amounts * is_source[:, None])
        context = Context(
            states=torch.from_numpy(tokens.states),
            actions=torch.from_numpy(tokens.actions),
            rewards=amounts[:, 0],
            discounts=torch.from_numpy(self.settings.gamma * tokens.going_on * is_followed),
            is_source=torch.from_numpy(is_source),
            fold_edges=(0, len(rows)),
        )
        visits = self._visits[rows] * self._visits.sum() / self._visits[rows].sum()
        return ImaginedTokens(context=context, amounts=amounts, visits=torch.from_numpy(visits))


def _summed(index: Integers, cells: Floats, size: int) -> Floats:
    """Add up the rows of (rows, columns) that have the same index, to give (size, columns)."""
    return np.column_stack([np.bincount(index, column, size) for column in cells.T])
