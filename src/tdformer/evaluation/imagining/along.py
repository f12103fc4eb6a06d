"""Rollouts that follow the log in time from logged starts, and the log's own returns."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.fit.timeline import Timeline
from tdformer.evaluation.imagining.drift import share_beyond
from tdformer.evaluation.imagining.policies import together
from tdformer.evaluation.imagining.recording import Record, Recorder, UnansweredError
from tdformer.evaluation.imagining.runs import Runs
from tdformer.evaluation.imagining.tracks import tracks_of
from tdformer.logs.columns import Floats, Integers
from tdformer.policies.targets import Target
from tdformer.support.progress import working
from tdformer.world.base import ALL_MEMBERS, Starts
from tdformer.world.learned.model import LearnedModel
from tdformer.world.learned.script import following_lines, nearest_rows
from tdformer.world.tracks import Tracks

_LIKE_STARTS = 0.05  # of the logged starts: the share among which a given state finds its likest
_MOST_TESTED = 20_000  # states, for a drift beyond the log
_STREAM = 24


@dataclass(frozen=True, eq=False, kw_only=True)
class Followed:
    """This is what came of one policy's rollouts along the log. Sums have a column per amount.

    Attributes:
        returns: from each start under the members' mean, (starts, amounts).
        members: how far each member's mean return is from that of all, (members, amounts).
        first_actions: what the policy did at each start.
        outside: the discounted share of the steps that were beyond what the log covers.
        unseen_penalty: what its states may cost beyond their reward, if that was learned.
    """

    returns: Floats
    members: Floats
    first_actions: Floats
    outside: float
    unseen_penalty: float
    tracks: Tracks


@dataclass(frozen=True, eq=False)
class AlongTheLog:
    """From logged starts, rollouts meet the log's own disturbances. Others draw their noise."""

    fit: Fit
    starts_per_member: int = 5  # each member follows one start in this many

    @cached_property
    def starts(self) -> Starts:
        """Each logged start is there at least once, and all equally often."""
        process, given = self.fit.process, self.fit.log.given
        rows = process.logged_starts.rows
        least = self.fit.settings.tuning.rollouts[0]
        if given is None:
            return Starts.logged(
                process.material.steps, rows.repeat(math.ceil(least / 2 / len(rows)))
            )
        # A given state takes its past, and the exogenous values to come, from a start like it.
        steps, rng = process.material.steps, self.fit.settings.rng(_STREAM)
        spread = steps.states.std(dim=0, correction=0)
        likest = []
        for _ in range(math.ceil(least / len(given))):
            some = rows[rng.permutation(len(rows))[: math.ceil(_LIKE_STARTS * len(rows))]]
            likest.append(some[nearest_rows(given, steps.states[some], spread)])
        return Starts(given.repeat(len(likest), 1), steps, torch.cat(likest))

    @cached_property
    def logged_returns(self) -> Floats:
        """Return the log's own returns from its starts, (starts, amounts).

        Where a run stops, it resumes as the rollouts do.
        """
        material = self.fit.process.material
        steps = material.steps
        now, after = (x[:, material.columns.exogenous] for x in material.observations)
        following = following_lines(steps.steps_before, steps.steps_after, now, after)
        rows = self.fit.process.logged_starts.rows
        returns = torch.zeros_like(steps.amounts[rows])
        for weight in self._step_weights:
            returns += weight * steps.amounts[rows]
            rows = following[rows]
        return returns.numpy()

    def follow(self, targets: Sequence[Target]) -> list[Followed | UnansweredError]:
        recorder = Recorder(
            model=self._model,
            starts=self.starts,
            blank_action=self.fit.log.sample.actions[0],
            most_runs=len(self._runs),
            settings=self.fit.settings,
        )
        every = [self._runs] * len(targets)
        found: list[Followed | UnansweredError] = []
        with working("Rolling the policies out", self.fit.settings.progress):
            for part in together(every, self.fit.log):
                records = recorder.record(targets[part], every[part])
                found += [x if isinstance(x, UnansweredError) else self._summed(x) for x in records]
        return found

    def _summed(self, record: Record) -> Followed:
        count, members = len(self.starts), self._model.members
        weights = self._step_weights[record.step]
        paid = weights[:, None] * record.amounts
        returns: Floats = np.column_stack(
            [np.bincount(record.run, x, len(self._runs)) for x in paid.T]
        )
        of_members = returns[count:].reshape(members, -1, returns.shape[1]).mean(axis=1)
        is_mean = record.run < count
        penalties = self.fit.process.unseen_penalties(torch.from_numpy(record.states[is_mean]))
        return Followed(
            returns=returns[:count],
            members=of_members - of_members.mean(axis=0),
            first_actions=record.actions[:count],
            tracks=tracks_of(record, self._runs, self.fit.log.schema.width),
            outside=self._outside(record, weights * is_mean),
            unseen_penalty=float(weights[is_mean] @ penalties.numpy()) / count,
        )

    def _outside(self, record: Record, weights: Floats) -> float:
        """Only a closed form that misses alike in all states can be followed past the log.

        Else its misses are its own errors, as at a contact, and replay would pay them out to a
        policy that never makes that contact.
        """
        far_out = float(np.average(record.left_range, weights=weights))
        if self._model.holds_beyond_log or self.fit.log.is_long_run:
            return far_out
        rows = np.flatnonzero(weights)[:: len(record) // _MOST_TESTED + 1]
        imagined = self.fit.ground.scaler(torch.from_numpy(record.states[rows]))
        return max(far_out, share_beyond(self._logged, imagined, torch.from_numpy(weights[rows])))

    @cached_property
    def _logged(self) -> torch.Tensor:
        states = self.fit.process.material.steps.states
        return self.fit.ground.scaler(states[:: len(states) // _MOST_TESTED + 1])

    @cached_property
    def _model(self) -> LearnedModel:
        process = self.fit.process
        model = process.replaying_model if self.fit.log.given is None else process.drawing_model
        return process.as_reenacted(model)

    @cached_property
    def _timeline(self) -> Timeline:
        return Timeline.of(self.fit.settings)

    @cached_property
    def _step_weights(self) -> Floats:
        return self._timeline.discounts * self._timeline.worths

    @cached_property
    def _runs(self) -> Runs:
        """The mean's runs come first. All members then follow the same few starts and noise."""
        count, members = len(self.starts), self._model.members
        shared: Integers = np.arange(0, count, self.starts_per_member)
        origin = np.concatenate([np.arange(count), np.tile(shared, members)])
        return Runs(
            origin=origin,
            member=np.append(np.full(count, ALL_MEMBERS), np.arange(members).repeat(len(shared))),
            lifetime=np.full(len(origin), len(self._timeline)),
            noise=origin,
        )
