import copy
import csv
import json
import shutil
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tdformer import InputError, td
from tdformer.models import (
    ChainOfThoughtTDTransformer,
    LinearTDTransformer,
    SoftmaxTDTransformer,
    load_models,
)
from tdformer.pretraining import Recipe, pretrain, streams, training
from tdformer.tasks import BoyanChains
from tests.helpers.contexts import assert_equal, every_model, problem

CHAINS = BoyanChains(states=5, features=3)
SMALL = Recipe(steps=6, context=5, tasks=2, windows=3, steps_per_task=4, report_every=2)


def episodic(count, length, rng):
    return problem(int(rng.integers(2**31)), n=length, batch=(count,))[0]


def train_plainly(model, draws, recipe):
    """One pass for each prediction and each target, and torch's own Adam and clipping."""
    optimiser = torch.optim.Adam(model.parameters(), weight_decay=recipe.weight_decay)
    for step in range(recipe.steps):
        n, halvings = recipe.context, step / (recipe.half_life or np.inf)
        optimiser.param_groups[0]["lr"] = recipe.learning_rate / 2**halvings
        losses, (draw, part) = [], divmod(step, recipe.steps_per_task)
        for task in range(recipe.tasks):
            path = draws[draw * recipe.tasks + task]
            for t in range(part * recipe.windows, (part + 1) * recipe.windows):
                window = path[t : t + n]
                if isinstance(model, ChainOfThoughtTDTransformer):
                    losses.append(td.eun(model.generate(window, cached=False)[-1], window))
                    continue
                after = model(path[t + 1 : t + n + 1], path.next_states[t + n, None]).detach()
                target = path.rewards[t + n] + path.discounts[t + n] * after
                losses.append((target - model(window, path.states[t + n, None])).square() / 2)
        optimiser.zero_grad()
        torch.stack(losses).mean().backward()
        if recipe.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
        optimiser.step()
    return model


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(streams, "_TRANSITIONS_PER_CALL", 80)


@every_model
@pytest.mark.parametrize("source", [CHAINS, episodic], ids=["chains", "episodes"])
@pytest.mark.parametrize(("shared", "masked", "clip"), [(True, False, None), (False, True, 0.05)])
def test_seeds_in_a_batch_train_as_a_plain_loop_would(build, source, shared, masked, clip):
    draws, recipe = [], replace(SMALL, clip=clip, start_scale=0.3)
    recipe = replace(recipe, weight_decay=0.1, half_life=2) if clip else recipe

    def recorded(*arguments):
        draws.append(source(*arguments))
        return draws[-1]

    model = build(3, 3, shared=shared, masked=masked)
    trained = pretrain(model, recorded, recipe, seeds=[7, 2]).models[2]
    start = copy.deepcopy(model).randomise(0.3, seed=2)
    assert (weights(trained) - weights(start)).abs().max() > 1e-3
    assert_equal(weights(trained), weights(train_plainly(start, draws[1], recipe)), 1e-6)


@pytest.mark.parametrize("layers", [1, 2, 4, 5])
def test_linear_attention_of_any_depth_trains_as_a_plain_loop_would(layers):
    model = LinearTDTransformer(3, layers, shared=False, masked=False).randomise(0.2)
    recipe, draws = replace(SMALL, start_scale=None), CHAINS(4, 17, np.random.default_rng(0))
    trained = pretrain(model, lambda *_: draws, recipe).models[0]
    assert_equal(weights(trained), weights(train_plainly(model, draws, recipe)), 1e-6)


def test_a_chain_of_thought_learns_to_lower_its_update_norm():
    recipe = Recipe(steps=300, context=10, tasks=16, learning_rate=1e-2, clip=0.1, report_every=30)
    loss = pretrain(ChainOfThoughtTDTransformer(3, 4), CHAINS, recipe).metrics["loss"][:, 0]
    assert loss[-1] < 0.5 * loss[0]


@every_model
@pytest.mark.parametrize("stop", [3, 4, 9])
def test_a_resumed_run_ends_with_identical_weights(build, stop, tmp_path):
    model, recipe, path = build(3, 2, dtype=torch.float32), replace(SMALL, steps=14), tmp_path / "c"
    whole = pretrain(model, CHAINS, recipe, seeds=[0, 5])
    pretrain(model, CHAINS, replace(recipe, steps=stop), seeds=[0, 5], checkpoint=path)
    resumed = pretrain(model, CHAINS, recipe, seeds=[0, 5], checkpoint=path)
    loaded = load_models(path)
    assert torch.equal(weights(resumed.models[5]), weights(whole.models[5]))
    assert torch.equal(loaded[5](*problem(0)), whole.models[5](*problem(0)))


def test_a_killed_process_resumes_to_identical_files(run, tmp_path):
    flags = [
        "pretrain",
        "linear",
        "--steps",
        "600",
        "--tasks",
        "1",
        "--windows",
        "2",
        "--context",
        "4",
        "--seeds",
        "2",
        "--out",
    ]
    code = (
        "from tdformer import cli; from tdformer.pretraining import streams, training; "
        "streams._TRANSITIONS_PER_CALL = 80; "
        "training._SECONDS_BETWEEN_SAVES = 0; cli.main()"
    )
    command = [sys.executable, "-c", code, *flags]
    with subprocess.Popen([*command, "killed"], cwd=tmp_path) as process:
        while not (tmp_path / "killed.metrics.csv").exists() and process.poll() is None:
            time.sleep(0.005)
        process.kill()
    assert "\n600," not in (tmp_path / "killed.metrics.csv").read_text()
    for name in ("killed", "whole"):
        assert run(*flags, name).status == 0
    killed, whole = (load_models(tmp_path / name)[1] for name in ("killed", "whole"))
    assert torch.equal(weights(killed), weights(whole))
    assert (tmp_path / "killed.metrics.csv").read_text() == (
        tmp_path / "whole.metrics.csv"
    ).read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"recipe": replace(SMALL, learning_rate=0.1)}, "differs in 'learning_rate'"),
        ({"recipe": replace(SMALL, steps=2)}, "already had 6 steps"),
        ({"source": replace(CHAINS, states=6)}, "differs in 'source'"),
        ({"model": SoftmaxTDTransformer(3, 2)}, "differs in 'kind'"),
        ({"seeds": [1]}, "differs in 'seeds'"),
    ],
)
def test_another_run_s_checkpoint_is_left_alone(changes, message, tmp_path):
    path = tmp_path / "checkpoint"
    given = {"model": LinearTDTransformer(3, 2), "source": CHAINS, "recipe": SMALL}
    pretrain(**given, checkpoint=path)
    before = path.read_bytes()
    with pytest.raises(InputError, match=message):
        pretrain(**given | changes, checkpoint=path)
    assert path.read_bytes() == before


def test_metrics_are_written_as_the_run_goes(tmp_path, monkeypatch):
    monkeypatch.setattr(training, "_SECONDS_BETWEEN_SAVES", 0)
    path, lines = tmp_path / "metrics.csv", []

    def measure(model):
        lines.append(len(path.read_text().splitlines()) if path.exists() else 0)
        return {"size": model.P.norm()}

    run = pretrain(
        LinearTDTransformer(3, 2), CHAINS, SMALL, seeds=[3], metrics=path, measure=measure
    )
    rows = list(csv.DictReader(path.read_text().splitlines()))
    assert lines == [0, 2, 3]
    assert [(row["step"], row["seed"]) for row in rows] == [("2", "3"), ("4", "3"), ("6", "3")]
    assert float(rows[-1]["size"]) == pytest.approx(run.models[3].P.norm().item())


def test_a_seed_that_overflows_is_reported_and_spares_the_others():
    def source(count, length, rng):
        drawn = CHAINS(count, length, rng)
        scale = 1e15 if rng.bit_generator.seed_seq.entropy[0] == 1 else 1
        return td.Transitions(scale * drawn.states, drawn.rewards, drawn.next_states, 0.9)

    model = LinearTDTransformer(3, 3, masked=False, dtype=torch.float32)
    run = pretrain(model, source, SMALL, seeds=[0, 1])
    assert run.diverged == [1]
    assert weights(run.models[1]).isfinite().all()
    assert_equal(weights(run.models[0]), weights(pretrain(model, CHAINS, SMALL).models[0]), 1e-5)


def test_frozen_parameters_stay_and_the_global_generator_is_untouched():
    model, state = LinearTDTransformer(3, 2), torch.get_rng_state()
    model.Q.requires_grad_(False)
    with torch.no_grad():
        trained = pretrain(model, CHAINS, replace(SMALL, start_scale=None)).models[0]
    assert torch.equal(trained.Q, model.Q)
    assert not torch.equal(trained.P, model.P)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"source": lambda *_: np.ones(3)}, "returned ndarray"),
        ({"source": BoyanChains(features=2)}, r"shape \(4, 17, 2\)"),
        ({"source": lambda *a: td.Transitions(*list(vars(CHAINS(*a)).values())[:3], 2)}, "0 to 1"),
        ({"seeds": 3}, r"range\(10\)"),
        ({"device": "abacus"}, "'abacus' cannot be used"),
        ({"metrics": __file__}, "would overwrite"),
    ],
)
def test_bad_arguments_are_refused(changes, message):
    with pytest.raises(InputError, match=message):
        pretrain(
            **{"model": LinearTDTransformer(3, 1), "source": CHAINS, "recipe": SMALL} | changes
        )


@pytest.mark.parametrize("model", ["softmax", "cot", "kernel", "linear"])
def test_the_command_trains_on_a_source_of_the_user_s(run, model):
    Path("own_tasks.py").write_text("import tdformer.tasks as t\ndraw = t.RandomMRPs(features=2)")
    flags = ["--source", "own_tasks:draw", "--steps", 3, "--per-layer", "--dense", "--json"]
    summary = json.loads(run("pretrain", model, "--seeds", 2, "--seed", 4, *flags).out)
    models = load_models(summary["checkpoint"])
    assert list(models) == summary["seeds"] == [4, 5]
    assert (models[5].state_dim, models[5].shared, models[5].masked) == (2, False, False)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--steps", 0], "--steps"),
        (["--source", "nowhere:draw"], "cannot import nowhere"),
        (["--source", "chains"], "module:function"),
        (["--out", "no/folder"], "folder does not exist"),
    ],
)
def test_the_command_explains_bad_flags(run, flags, message):
    outcome = run("pretrain", "cot", *flags)
    assert outcome.status == 2
    assert message in outcome.err


@every_model
def test_held_out_transitions_are_predicted_from_one_context(build):
    model, draws = build(3, 2), episodic(5, 15, np.random.default_rng(0))
    recipe = Recipe(steps=1, context=9, tasks=1, held_out=6, start_scale=None)
    metrics = pretrain(model, lambda *_: draws, recipe).metrics
    context, rest = draws[0, :9], draws[0, 9:]
    values = model(context, rest.states)
    targets = rest.rewards + rest.discounts * model(context, rest.next_states)
    assert metrics["loss"].item() == pytest.approx((targets - values).square().mean().item())
    norm = td.neu(values, targets, model.parameters())
    assert metrics["gradient_norm"].item() == pytest.approx(norm.item())


@pytest.mark.parametrize("version", [1, 2])
def test_checkpoints_of_every_released_version_still_open_and_resume(version, tmp_path):
    stored = Path(__file__).parents[1] / f"stored/checkpoint-v{version}.safetensors"
    path = Path(shutil.copy(stored, tmp_path))
    assert load_models(path)[1](*problem(0, queries=1)).item() == pytest.approx(0.02034511627311477)
    model, recipe = SoftmaxTDTransformer(3, 2), replace(SMALL, steps=8)
    run = pretrain(model, CHAINS, recipe, seeds=[0, 1], checkpoint=path)
    assert run.metrics["step"][:, 0].tolist() == [2, 4, 6, 8]
