"""What an estimator is, and the work that estimators share when they value some policies."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

from tdformer.evaluation.estimators.likeness import Likeness
from tdformer.evaluation.fit.fit import Fit
from tdformer.evaluation.imagining.along import AlongTheLog, Followed
from tdformer.evaluation.imagining.policies import imagine
from tdformer.evaluation.imagining.recording import UnansweredError
from tdformer.evaluation.imagining.returns import Imagined
from tdformer.evaluation.scores import Score
from tdformer.logs.notes import Note
from tdformer.policies.targets import Target
from tdformer.values.critics.base import Critic
from tdformer.values.solving import Weighed, solve, weighed
from tdformer.world.tracks import Contrast

_LIKENESS_STREAM = 25


@dataclass(frozen=True)
class Scored:
    """A score comes with the `critic` that belongs to it, if it has its own, and any `notes`.

    One from rollouts has some of their `paths`.

    The estimators that it `supersedes` still test it, but answer only if it fails. Those that it
    `overrules` assume what it has shown to be false, and do not run.
    """

    score: Score
    critic: Critic | None = None
    supersedes: tuple[str, ...] = ()
    overrules: tuple[str, ...] = ()
    notes: tuple[Note, ...] = ()
    paths: Contrast | None = None


class Estimator(ABC):
    """Estimators are peers. Each asks an inquiry for the parts that it needs.

    Attributes:
        names: those of its scores, by which a user may ask for it.
        always_runs: it is shown beside any other that a user asks for, and tests that.
        uses_model: it needs the learned model, which can be trained while other work goes on.
    """

    names: ClassVar[tuple[str, ...]]
    always_runs: ClassVar[bool] = False
    uses_model: ClassVar[bool] = False

    def obstacle(self, fit: Fit, target: Target) -> str | None:
        """Say why it cannot value the policy, with the remedy, or else return None."""
        return None

    def remark(self, fit: Fit, obstacle: str) -> str | None:
        """Return what a user should be told when it stands aside unasked, if anything."""
        return None

    def suffices(self, fit: Fit) -> bool:
        """Tell whether the others have nothing to add on this log, and need not run unasked."""
        return False

    @abstractmethod
    def score(self, inquiry: "Inquiry", target: Target) -> list[Scored]:
        """Return its scores of one of the inquiry's policies."""


@dataclass(frozen=True, eq=False)
class Inquiry:
    """An inquiry values some policies together, so that they share passes and rollouts.

    Attributes:
        beside_model: the learned model values them too, so TD reads the rows that it is checked on.
    """

    fit: Fit
    targets: Sequence[Target]
    beside_model: bool = False
    _scores: dict[tuple[Estimator, Target], list[Scored]] = field(default_factory=dict)
    _likenesses: dict[Target, Likeness] = field(default_factory=dict)

    def scores(self, estimator: Estimator, target: Target) -> list[Scored]:
        """Return an estimator's scores, which are made once however many build on them."""
        if (estimator, target) not in self._scores:
            self._scores[estimator, target] = estimator.score(self, target)
        return self._scores[estimator, target]

    @cached_property
    def solutions(self) -> dict[Target, Weighed]:
        """Return TD's solution for each policy."""
        fit = self.fit
        passes = fit.process.beside_model(fit.passes) if self.beside_model else fit.passes
        solved = solve(fit.ground, passes, self.targets, fit.log.given)
        return dict(zip(self.targets, weighed(solved, fit.log.given), strict=True))

    def imagined(self, target: Target) -> Imagined:
        """Return what comes of a policy's rollouts in the learned model."""
        found = self._imagined[target]
        if isinstance(found, UnansweredError):
            raise found
        return found

    def followed(self, target: Target) -> Followed:
        """Return what comes of a policy's rollouts along the log."""
        found = self._followed[target]
        if isinstance(found, UnansweredError):
            raise found
        return found

    def likeness(self, target: Target) -> Likeness:
        """Return how like a policy's the logged episodes are."""
        if target not in self._likenesses:
            material = self.fit.process.material
            self._likenesses[target] = Likeness(
                steps=material.steps,
                episodes=self.fit.process.episodes,
                actions=material.spaces.actions,
                target=target,
                rng=self.fit.settings.rng(_LIKENESS_STREAM),
            )
        return self._likenesses[target]

    @cached_property
    def along(self) -> AlongTheLog:
        return AlongTheLog(self.fit)

    @cached_property
    def _followed(self) -> dict[Target, Followed | UnansweredError]:
        return dict(zip(self.targets, self.along.follow(self.targets), strict=True))

    @cached_property
    def _imagined(self) -> dict[Target, Imagined | UnansweredError]:
        return dict(zip(self.targets, imagine(self.fit, self.targets), strict=True))
