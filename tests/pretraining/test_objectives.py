"""Each objective against its definition, and from the command line."""

import copy
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy

from tdformer import InputError
from tdformer.models import LinearTDTransformer, QLearningTransformer, load_models
from tdformer.pretraining import Recipe, pretrain, streams
from tdformer.pretraining.recipe import OBJECTIVES
from tdformer.tasks import Bandits, BoyanChains, Darkroom, RandomMDPs
from tests.helpers.contexts import assert_equal
from tests.models.test_standard import built
from tests.pretraining.test_pretrain import weights

PROCESSES = RandomMDPs(states=4, features=3)
ONE_STEP = Recipe(steps=1, context=5, tasks=2, start_scale=None)


@pytest.fixture(autouse=True)
def one_draw_at_a_time(monkeypatch):
    monkeypatch.setattr(streams, "_TRANSITIONS_PER_CALL", 1)


def plain_loss(objective, model, context, step):
    now, after = model(context, torch.stack([step.states[0], step.next_states[0]]))
    if objective == "td":
        target = step.rewards[0] + step.discounts[0] * after.max().detach()
        return (target - now[step.actions[0]]).square()
    label = step.actions[0] if objective == "distillation" else step.optimal_values[0].argmax()
    return cross_entropy(now, label)


@pytest.mark.parametrize(
    ("objective", "held_out"), [*((x, 0) for x in OBJECTIVES), ("td", 3), ("optimal-action", 3)]
)
def test_the_loss_and_its_gradient_are_those_of_a_plain_loop(objective, held_out):
    drawn = PROCESSES(2, 5 + (held_out or 1), np.random.default_rng(0))
    model, recipe = built(actions=3), replace(ONE_STEP, objective=objective, held_out=held_out)
    metrics = pretrain(model, lambda *_: drawn, recipe).metrics

    # The length of each context, and the step that it predicts.
    cases = [(5, t) for t in range(5, 8)] if held_out else [(t, t) for t in range(1, 6)]
    losses = [
        plain_loss(objective, model, drawn[task, :n], drawn[task, t : t + 1])
        for task in range(2)
        for n, t in cases
    ]
    loss = torch.stack(losses).mean()
    gradients = torch.autograd.grad(loss / 2 if objective == "td" else loss, model.parameters())
    norm = torch.cat([gradient.flatten() for gradient in gradients]).norm()
    assert metrics["loss"].item() == pytest.approx(loss.item())
    assert metrics["gradient_norm"].item() == pytest.approx(norm.item())


class Constant(torch.nn.Module):
    def __init__(self, actions):
        super().__init__()
        self.logits = torch.nn.Parameter(torch.zeros(actions))

    def forward(self, context, queries):
        return self.logits.expand(*queries.shape[:2], -1)


def test_a_model_that_is_not_causal_meets_every_length_and_distils_the_teacher():
    model, contexts = Constant(5), []
    model.register_forward_pre_hook(lambda _, given: contexts.append(given[0]))

    class Stubborn(Bandits):
        def _teacher(self, tasks, rng):
            return lambda walk, states: states + 3

    recipe = replace(ONE_STEP, objective="distillation", steps=30, learning_rate=0.3)
    trained = pretrain(model, Stubborn(), recipe).models[0]
    assert {context.rewards.shape[1] for context in contexts} == {1, 2, 3, 4, 5}
    assert trained.logits.softmax(dim=0)[3] > 0.95


def test_optimal_actions_that_tie_share_the_label():
    room = Darkroom(size=3, horizon=1, goals=[(2, 2)])
    recipe = replace(ONE_STEP, objective="optimal-action", steps=20, learning_rate=0.3)
    trained = pretrain(Constant(5), lambda *x: room.draw(x[0], x[2]).sample(*x[1:]), recipe)
    chances = trained.models[0].logits.softmax(dim=0).tolist()
    assert chances == pytest.approx([0.5, 0, 0.5, 0, 0], abs=0.01)


def next_reward_error(model, tasks):
    predicted = model(tasks[:, :-1], tasks.states[:, -1:])[:, 0]
    return (predicted - tasks.rewards[:, -1]).square().mean()


def test_a_function_trains_a_construction_as_a_plain_loop_would():
    drawn = BoyanChains(features=3)(2, 6, np.random.default_rng(0))
    model = LinearTDTransformer(3, 2)
    recipe = replace(ONE_STEP, objective=next_reward_error, steps=3, clip=None)
    trained = pretrain(model, lambda *_: drawn, recipe, seeds=[0, 1]).models[1]
    plain = copy.deepcopy(model)
    optimiser = torch.optim.Adam(plain.parameters(), recipe.learning_rate)
    for _ in range(3):
        optimiser.zero_grad()
        next_reward_error(plain, drawn).backward()
        optimiser.step()
    assert_equal(weights(trained), weights(plain), 1e-8)


@pytest.mark.parametrize(
    ("model", "objective"),
    [
        (QLearningTransformer(3, 2, actions=3, sink_value=1), "td"),
        (QLearningTransformer(3, 2, actions=3, policy="logged", shared=False), "optimal-action"),
        (built(actions=3), "distillation"),
        (built(), next_reward_error),
    ],
)
def test_a_run_resumes_to_identical_weights_and_opens(model, objective, tmp_path):
    recipe, path = Recipe(objective=objective, steps=4, context=5, tasks=2), tmp_path / "run"
    whole = pretrain(model, PROCESSES, recipe, seeds=[0, 3]).models[3]
    for steps in (2, 4):
        pretrain(model, PROCESSES, replace(recipe, steps=steps), seeds=[0, 3], checkpoint=path)
    context = PROCESSES(1, 5, np.random.default_rng(0))
    opened = load_models(path)[3]
    assert torch.equal(opened(context, context.states), whole(context, context.states))
    with pytest.raises(InputError, match="differs in 'objective'"):
        pretrain(model, PROCESSES, replace(recipe, objective=max), seeds=[0, 3], checkpoint=path)


@pytest.mark.parametrize(
    ("model", "source", "options", "message"),
    [
        (built(), PROCESSES, {"objective": "dpt"}, "'optimal-action'"),
        (built(), PROCESSES, {"objective": "optimal-action"}, "a number for each"),
        (built(), PROCESSES, {"objective": "distillation"}, "a number for each"),
        (built(), PROCESSES, {"objective": lambda *_: 1.0}, "one number as a tensor"),
        (built(3), PROCESSES, {"objective": "distillation", "held_out": 2}, "later actions"),
        (built(3), PROCESSES, {"windows": 2}, "slides a window"),
        (built(3), BoyanChains(features=3), {}, "no actions"),
        (built(), BoyanChains(features=3), {"objective": "distillation"}, "tasks with actions"),
        (Constant(2), PROCESSES, {}, "the model has 2"),
        (
            built(3),
            lambda *x: replace(PROCESSES(*x), optimal_values=None),
            {"objective": "optimal-action"},
            "needs labels",
        ),
    ],
)
def test_what_does_not_go_together_is_refused(model, source, options, message):
    with pytest.raises(InputError, match=message):
        pretrain(model, source, replace(ONE_STEP, **options))


@pytest.mark.parametrize(
    ("flags", "shape"),
    [
        (["q-learning", "--features", 2], (2, 3)),
        (["standard", "--source", "bandits", "--objective", "distillation"], (1, 5)),
        (["standard", "--source", "darkroom", "--objective", "optimal-action"], (2, 5)),
        (["standard", "--objective", "own_loss:loss"], (4, None)),
    ],
)
def test_the_command_fits_the_model_to_the_source(run, flags, shape):
    Path("own_loss.py").write_text("loss = lambda model, x: model(x, x.states).square().mean()")
    outcome = run("pretrain", *flags, "--steps", 2, "--tasks", 2, "--context", 4, "--json")
    model = load_models(json.loads(outcome.out)["checkpoint"])[0]
    assert (model.state_dim, model.actions) == shape
