"""From logged steps to a learned model."""

from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from tdformer.logs.columns.states import StateSchema
from tdformer.networks.ensemble import Ensemble
from tdformer.networks.training import BATCH_ROWS, WIDTH, Problem, Trainer
from tdformer.support.parallel import both, on_one_thread
from tdformer.transitions.actions import ActionSpace
from tdformer.transitions.scaling import Scaler
from tdformer.world.base import Starts
from tdformer.world.learned.amounts import Payments
from tdformer.world.learned.columns import LINK_ERRORS, Columns, correlations, idle_columns
from tdformer.world.learned.endings import Endings
from tdformer.world.learned.examples import Effort, Examples, Teacher
from tdformer.world.learned.inputs import Inputs, with_move
from tdformer.world.learned.model import LearnedModel
from tdformer.world.learned.moves import MoveLoss, Moves, Noise, Outputs, noise_rows, output_widths
from tdformer.world.rollouts import forecast
from tdformer.world.steps import Steps

_DEPTH = 3  # hidden layers; two extrapolate worse, and four no better
_WIDE_FROM = 300_000  # predicted cells, which pay for hidden layers of twice the width
_LARGE_FROM = 20_000  # steps
_MEMBERS_IF_LARGE = 2  # in the same time, five are less accurate
_ROWS_PER_TRAINING_STEP = 4  # each further step takes this many more transitions
_TRIAL_STEPS = 400  # show whether a large log's model needs the action before
_LEAST_LAG = 0.15  # a rough trial's errors have a little correlation with anything
_PROBED_STEPS = 20_000
_JUDGED_AHEAD = 10  # a large log's model is judged by its forecasts of this many steps too
_JUDGED_FORECASTS = 256
_RANGE_MARGIN = 0.25  # of a column's logged range: so far out, the model knows nothing
_NOISE_STREAM, _PROBE_STREAM = 9, 14


@dataclass(frozen=True, eq=False, kw_only=True)
class Spaces:
    """Spaces say what a log's states and actions are.

    Attributes:
        has_ids: an observation is one small whole number, and so may be a name.
        folds: how many there are.
    """

    schema: StateSchema
    scaler: Scaler
    actions: ActionSpace
    has_ids: bool
    folds: int


def fit_learned(material: "Material", trainer: Trainer, effort: Effort) -> LearnedModel:
    """Fit a model. It is the same however many threads there are."""
    with on_one_thread():
        return material.model(trainer, effort)


@dataclass(frozen=True, eq=False)
class Material:
    steps: Steps
    spaces: Spaces

    def model(self, trainer: Trainer, effort: Effort) -> LearnedModel:
        """The model recalls the action before if the errors of a first one go with that."""
        teacher = Teacher(trainer, self.members, effort)
        forgetful = self._forgetful_inputs
        recalling = replace(forgetful, recalls=True)
        if earlier := trainer.earlier.get("dynamics"):
            for inputs in (forgetful, recalling):
                if inputs.width == earlier.inputs:
                    return self._fitted(inputs, teacher)
        if not self._is_large:
            first = self._fitted(forgetful, teacher)
            return self._fitted(recalling, teacher) if self._needs_past(first, trainer) else first
        brief = Effort(moves=(_TRIAL_STEPS, _TRIAL_STEPS), others=_TRIAL_STEPS)
        trial = self._fitted(forgetful, Teacher(replace(trainer, earlier={}), self.members, brief))
        return self._fitted(recalling if self._needs_past(trial, trainer) else forgetful, teacher)

    def _fitted(self, inputs: Inputs, teacher: Teacher) -> LearnedModel:
        steps = self.steps
        read = inputs(steps.states, steps.actions, inputs.pasts_of(steps))
        examples = Examples(read, steps.fold, steps.weights)
        going_on = examples[self._goes_on]
        model, ongoing = both(
            partial(self._with_moves, inputs, going_on, teacher),
            partial(self._ongoing_payments, going_on, teacher),
            teacher.device,
        )
        return self._with_endings(replace(model, ongoing=ongoing), examples, teacher)

    def _with_moves(self, inputs: Inputs, examples: Examples, teacher: Teacher) -> LearnedModel:
        """Return a model that has only its moves."""
        columns, (now, after) = self._columns, self._moves
        least, most = teacher.effort.moves
        is_wide = len(now) * len(columns.learned) >= _WIDE_FROM
        hidden = [2 * WIDTH if is_wide else WIDTH] * _DEPTH
        problem = Problem(
            name="dynamics",
            inputs=examples.inputs.to(teacher.device),
            fold=examples.fold,
            weights=examples.weights,
            sizes=[*hidden, max(sum(output_widths(columns)), 1)],
            loss=MoveLoss(columns, now, after, teacher.device),
            members=teacher.members,
            steps=min(least + len(now) // _ROWS_PER_TRAINING_STEP, most),
            batch_rows=2 * BATCH_ROWS if self._is_large else BATCH_ROWS,
            judge=partial(self._forecast_loss, inputs) if self._judged_rows else None,
            members_apart=self._is_large,
        )
        network = teacher.trainer.train(problem)

        rng = teacher.trainer.rng(_NOISE_STREAM)
        rows = noise_rows(len(now), examples.weights, rng)
        outputs = network(problem.inputs[rows]).cpu()
        noise = Noise.fit(columns, outputs, now[rows], after[rows], rng)
        return self._bare_model(inputs, Moves(columns, network, noise))

    def _ongoing_payments(self, examples: Examples, teacher: Teacher) -> Payments:
        steps, rows = self.steps, self._goes_on
        examples = examples.with_inputs(
            with_move(examples.inputs, self._columns.move(*self._moves))
        )
        return Payments.fit(
            "", examples, steps.amounts[rows] * ~steps.terminated[rows, None], teacher
        )

    def _with_endings(
        self, model: LearnedModel, examples: Examples, teacher: Teacher
    ) -> LearnedModel:
        steps, terminated = self.steps, self.steps.terminated
        endings = Endings()
        if terminated.any():
            mean_outputs = model.moves.network(examples.inputs.to(teacher.device)).mean(dim=0)
            outputs = Outputs.split(mean_outputs.cpu(), self._columns)
            examples = examples.with_inputs(with_move(examples.inputs, outputs.location))
            expected = model.expected_states(outputs, steps.states)
            endings = Endings.fit(examples, expected, terminated, teacher)
        final = Payments.fit("last ", examples[terminated], steps.amounts[terminated], teacher)
        return replace(model, endings=endings, final=final)

    def _bare_model(self, inputs: Inputs, moves: Moves) -> LearnedModel:
        low, high = self._range
        return LearnedModel(
            schema=self.spaces.schema,
            inputs=inputs,
            moves=moves,
            low=low,
            high=high,
            transitions=len(self.steps),
        )

    def _forecast_loss(self, inputs: Inputs, network: Ensemble, members: range) -> Tensor:
        """Return the loss of each of those members after following held-out actions a while."""
        model = self._bare_model(inputs, Moves(self._columns, network))
        rows = torch.cat([self._judged_rows[member] for member in members])
        own = torch.arange(len(members)).repeat_interleave(_JUDGED_FORECASTS)
        imagined = forecast(model, self.steps, rows, _JUDGED_AHEAD, own)[-1]
        real = self.steps.next_states[rows + _JUDGED_AHEAD - 1]
        learned = self._columns.learned
        errors = (model.latest(imagined) - model.latest(real))[:, learned.columns] / learned.spread
        by_column = errors.abs().log1p().unflatten(0, (len(members), -1)).mean(dim=1)
        losses = by_column.clamp(min=1e-30).log().sum(dim=1) / max(len(learned), 1) ** 0.5
        return torch.as_tensor(losses).to(network.layers[0])

    def _needs_past(self, model: LearnedModel, trainer: Trainer) -> bool:
        """Tell whether the action before goes with held-out errors of the moves or the reward."""
        steps = self.steps
        rows = (steps.follows & (steps.fold < model.members)).nonzero()[:, 0]
        rows = rows[:: len(rows) // _PROBED_STEPS + 1]
        if not len(rows):
            return False
        state = model.reset(Starts.logged(steps, rows), member=steps.fold[rows])
        draws = torch.from_numpy(trainer.rng(_PROBE_STREAM).random(len(rows)))
        step = model.step(state, steps.actions[rows], draws)
        of_moves = model.latest(steps.next_states[rows]) - model.latest(
            step.next_state.observations
        )
        of_moves *= ~steps.terminated[rows, None]
        of_reward = steps.amounts[rows, :1] - step.amounts[:, :1]
        before = self.spaces.actions.standardised(steps.actions[rows - 1])
        strongest = correlations(before, torch.cat([of_moves, of_reward], dim=1)).abs().max()
        by_chance = LINK_ERRORS / len(rows) ** 0.5
        return float(strongest) > max(by_chance, _LEAST_LAG if self._is_large else 0)

    @cached_property
    def _is_large(self) -> bool:
        """A small log is short of rows, and a large one of time: fewer members get more steps."""
        rows = len(self.steps)
        has_every_fold = len(self.steps.fold.unique()) == self.spaces.folds
        cells = rows * int((~self._is_idle).sum())
        return rows > _LARGE_FROM and cells >= _WIDE_FROM and has_every_fold

    @property
    def members(self) -> int:
        return _MEMBERS_IF_LARGE if self._is_large else self.spaces.folds

    @cached_property
    def _goes_on(self) -> Tensor:
        """Return the steps that moves are learned from.

        If none goes on, the next state does not matter, and all teach that it stays as it is.
        """
        terminated = self.steps.terminated
        return (~terminated | terminated.all()).nonzero()[:, 0]

    @cached_property
    def _observations(self) -> tuple[Tensor, Tensor]:
        """Return the latest observations before and after every step, in warped columns."""
        width = self.spaces.schema.width
        warp = self.spaces.scaler.warp.among_first(width)
        return warp(self.steps.states[:, :width]), warp(self.steps.next_states[:, :width])

    @cached_property
    def _moves(self) -> tuple[Tensor, Tensor]:
        now, after = self._observations
        return now[self._goes_on], after[self._goes_on]

    @cached_property
    def _range(self) -> tuple[Tensor, Tensor]:
        low, high = torch.cat(self._observations).aminmax(dim=0)
        margin = _RANGE_MARGIN * (high - low)
        return low - margin, high + margin

    @cached_property
    def _label_counts(self) -> list[int]:
        schema = self.spaces.schema
        return schema.category_counts[: schema.width]

    @cached_property
    def _is_idle(self) -> Tensor:
        steps = self.steps
        actions = self.spaces.actions.standardised(steps.actions)
        outcomes = torch.column_stack([steps.amounts, steps.terminated])
        is_number = torch.tensor(self._label_counts) == 0
        return is_number & idle_columns(*self._observations, actions, outcomes)

    @cached_property
    def _forgetful_inputs(self) -> Inputs:
        schema, scaler = self.spaces.schema, self.spaces.scaler
        is_unread = pad(self._is_idle.repeat(schema.history), (0, len(schema.clocks)))
        return Inputs(scaler[~is_unread[scaler.column]], self.spaces.actions)

    @cached_property
    def _columns(self) -> Columns:
        weights = self.steps.weights
        return Columns.fit(
            *self._moves,
            weights=None if weights is None else weights[self._goes_on],
            are_names=[count > 0 or self.spaces.has_ids for count in self._label_counts],
            is_idle=self._is_idle,
            carries=bool(self.spaces.schema.fields[0].usual),
        )

    @cached_property
    def _judged_rows(self) -> list[Tensor]:
        """Return, for each member of a large log's model, where its judged forecasts start."""
        if not self._is_large:
            return []
        is_long = self.steps.steps_after >= _JUDGED_AHEAD
        each = [(is_long & (self.steps.fold == k)).nonzero()[:, 0] for k in range(self.members)]
        if min(map(len, each)) < _JUDGED_FORECASTS:
            return []
        return [x[torch.linspace(0, len(x) - 1, _JUDGED_FORECASTS).long()] for x in each]
