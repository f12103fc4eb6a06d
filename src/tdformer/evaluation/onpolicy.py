"""The value of the policy that made the log."""

from dataclasses import replace

import numpy as np

from tdformer.evaluation.anchors import episode_starts, episode_tails, given_starts
from tdformer.evaluation.answer import Answer, Starts
from tdformer.evaluation.bounds import rounding_noise, value_bounds
from tdformer.evaluation.census import Census
from tdformer.evaluation.context import lay_out
from tdformer.evaluation.explanation import Explanation, explain
from tdformer.evaluation.fitting import ChosenKernel, KernelFit, TableFit
from tdformer.evaluation.goodness import held_out_r2, realised_returns
from tdformer.evaluation.interval import UnitErrors, blended_margin, margin_elsewhere, td_margin
from tdformer.evaluation.layer_verdict import judge_layers
from tdformer.evaluation.layers import run_layers
from tdformer.evaluation.memory import history_gain
from tdformer.evaluation.result import ValueFunction
from tdformer.evaluation.settings import Settings
from tdformer.evaluation.tabular import is_discrete
from tdformer.evaluation.trained import run_model
from tdformer.evaluation.verdict import Evidence, judge
from tdformer.logs.trajectories import Trajectories
from tdformer.models.base import TDTransformer


class OnPolicy:
    """One fit, which answers for any start states."""

    def __init__(self, log: Trajectories, settings: Settings) -> None:
        self._log, self._settings = log, settings
        self._rng = np.random.default_rng(settings.seed)
        self._raw, self._layout = lay_out(log, settings.gamma, self._rng, settings.device)
        self._fit = fit = (
            TableFit(self._raw, log._schema, settings.stages)
            if is_discrete(self._raw, log._schema)
            else KernelFit(self._raw, log._schema, settings.stages, self._rng)
        )
        census = Census.of(log, settings)
        self._noise = rounding_noise(census, settings.gamma, settings.stages)
        self._bounds = value_bounds(census, settings.gamma, settings.stages)
        returns = realised_returns(fit, settings.gamma)
        self._r2 = held_out_r2(fit, returns, self._noise)
        self._returns_spread = float(returns.std(correction=0))
        tabular = isinstance(fit, TableFit)
        self._history_gain = (
            0.0 if fit.horizon else history_gain(fit.context, fit.held_out, tabular)
        )

    def answer(self, starts: Starts) -> Answer:
        return self._judged(self._evidence(starts), starts)

    def answer_by_layers(self, starts: Starts, model: TDTransformer | None) -> Answer:
        log, settings, evidence = self._log, self._settings, self._evidence(starts)
        default = self._judged(evidence, starts)
        assert default.function is not None
        assert settings.depth is not None
        layers = (
            run_layers(self._fit, settings.method, settings.depth, settings.gamma, self._rng)
            if model is None
            else run_model(model, self._raw, settings.gamma, self._rng)
        )
        first = starts.states
        if first is None:
            first = episode_starts(log, self._raw, self._layout, None).states
        checked = self._raw.some_states()
        note = f"The layers read a sample of {layers.transitions:,} transitions."
        return Answer(
            judge_layers(layers, self._fit.critic, evidence, default.verdict, first, checked),
            replace(default.function, critic=layers.critic),
            margin=layers.margin,
            notes=(note,) if layers.transitions < log.transitions else (),
        )

    def chosen_kernel(self) -> ChosenKernel | None:
        return self._fit.kernel if isinstance(self._fit, KernelFit) else None

    def explain(self) -> Explanation:
        return explain(self._fit, self._layout, self._settings.gamma)

    def _judged(self, evidence: Evidence, starts: Starts) -> Answer:
        function = ValueFunction(self._log._schema, self._fit.critic, evidence.bounds)
        verdict = judge(Census.of(self._log, self._settings, starts.episodes), evidence)
        return Answer(verdict, function, evidence.margin, self._r2)

    def _evidence(self, asked: Starts) -> Evidence:
        log, fit, layout, confidence = self._log, self._fit, self._layout, self._settings.confidence
        gamma, horizon, context = self._settings.gamma, self._settings.stages, fit.context
        starts = episode_starts(log, context, layout, horizon).among(asked.episodes)
        tails = episode_tails(log, context, layout, gamma, horizon).among(asked.episodes)
        given = [] if asked.states is None else [given_starts(fit.encode(asked.states), horizon)]
        td, returns, *from_given = fit.estimates([starts, tails, *given])
        from_starts = UnitErrors.of(td, starts, layout)
        margin = (
            blended_margin(
                from_starts, UnitErrors.of(returns, starts, layout), confidence, self._noise
            )
            if layout.units_are_groups
            else td_margin(from_starts, confidence)
        )
        exact = isinstance(fit, TableFit) and not margin.disagrees
        if given:
            td, tails, exact = from_given[0], given[0], isinstance(fit, TableFit)
            margin = margin_elsewhere(UnitErrors.of(td, tails, layout), margin, confidence)

        return Evidence(
            value=td.plain if exact else margin.centre,
            margin=margin,
            state_values=fit.space.read(context.some_states(), fit.weights[:, -1:]),
            bounds=self._bounds,
            noise=self._noise,
            held_out_r2=self._r2,
            tail_share=float(tails.weight.mean()),
            unsupported_share=fit.unsupported_share(tails),
            unfamiliar_share=0.0 if asked.states is None else fit.unfamiliar_share(asked.states),
            history_gain=self._history_gain,
            returns_spread=self._returns_spread,
        )
