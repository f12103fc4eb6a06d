"""A user's own module: its seeds' starts, its checkpoints, and `evaluate(weights=)`."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import tdformer
from tdformer import InputError, td
from tdformer.models import QLearningTransformer, StandardTransformer, load_models, pretrained
from tdformer.pretraining import Recipe, pretrain
from tdformer.pretraining.starts import started
from tdformer.tasks import BoyanChains
from tests.pretraining.test_pretrain import small_blocks, weights  # noqa: F401

CHAINS = BoyanChains(states=4, features=2)
RECIPE = Recipe(steps=4, context=5, tasks=3, held_out=2)


class Own(nn.Module):
    """It has buffers, dropout, tied and frozen weights, a bare parameter, and float32 within."""

    def __init__(self, dropout=0.2, width=4):
        super().__init__()
        self.embed = nn.Linear(2, width)
        self.embed.bias.requires_grad_(False)
        self.again = self.embed
        self.norm = nn.BatchNorm1d(width)
        self.dropout = nn.Dropout(dropout)
        self.gain = nn.Parameter(torch.ones(()))

    def forward(self, context, queries):
        keys = self.norm(self.embed(context.states.float()).mT)
        attention = (self.dropout(self.again(queries)) @ keys).softmax(dim=-1)
        return self.gain * (attention @ context.rewards[..., None])[..., 0]


class ZeroHead(nn.Sequential):
    def reset_parameters(self):
        nn.init.zeros_(self[-1].weight)


def test_each_seed_has_its_own_start_whatever_the_others_are():
    model, recipe = Own(), replace(RECIPE, steps=1, learning_rate=1e-12)
    state = torch.get_rng_state()
    first, second = pretrain(model, CHAINS, recipe, seeds=[1, 2]).models.values()
    assert torch.equal(
        weights(second), weights(pretrain(model, CHAINS, recipe, seeds=[2]).models[2])
    )
    assert torch.equal(state, torch.get_rng_state())
    assert (first.embed.weight != second.embed.weight).all()
    assert 0 < abs(first.gain - second.gain) < 0.2 > abs(first.gain - 1)
    assert torch.equal(first.embed.bias, model.embed.bias)


def test_a_module_s_own_initialisation_has_the_last_word():
    model = ZeroHead(nn.MultiheadAttention(4, 2), nn.Linear(4, 1))
    first, second = (started(model, 0.03, seed) for seed in (0, 1))
    assert (first[0].in_proj_weight - second[0].in_proj_weight).std() > 0.2
    assert not first[-1].weight.any()


@pytest.mark.parametrize(("model", "scale"), [(Own(), None), (pretrained(), 0.03)])
def test_weights_to_fine_tune_are_kept(model, scale):
    assert torch.equal(weights(started(model, scale, seed=1)), weights(model))


def test_a_run_resumes_to_the_same_weights_and_buffers(tmp_path):
    model, path = Own(), tmp_path / "run"
    whole = pretrain(model, CHAINS, RECIPE, seeds=[0, 5]).models[5]
    pretrain(model, CHAINS, replace(RECIPE, steps=3), seeds=[0, 5], checkpoint=path)
    resumed = pretrain(Own(), CHAINS, RECIPE, seeds=[0, 5], checkpoint=path).models[5]
    for other in (resumed, load_models(path, Own())[5]):
        torch.testing.assert_close(other.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert whole.norm.num_batches_tracked == 4

    before = path.read_bytes()
    for other in (Own(dropout=0.5), Own(width=3)):
        with pytest.raises(InputError, match="differs in"):
            pretrain(other, CHAINS, RECIPE, seeds=[0, 5], checkpoint=path)
    assert path.read_bytes() == before
    with pytest.raises(InputError, match=r"'Own'.*model=that"):
        load_models(path)
    with pytest.raises(InputError, match=r"do not fit that model, at 'embed\.weight'"):
        load_models(path, Own(width=3))


def test_the_command_trains_and_resumes_what_a_function_builds(run):
    Path("own_model.py").write_text(f"from {__name__} import Own")
    flags = ["own_model:Own", "--features", 2, "--tasks", 2, "--start-scale", 0, "--json"]
    for steps in (1, 2):
        summary = json.loads(run("pretrain", *flags, "--steps", steps).out)
    assert load_models(summary["checkpoint"], Own())[0].norm.num_batches_tracked == 2


def short_log(columns=2):
    rng = np.random.default_rng(0)
    paths = rng.integers(2, size=(10, 5, columns)) + 0.5
    return {
        "observations": paths[:, :-1].reshape(40, columns),
        "next_observations": paths[:, 1:].reshape(40, columns),
        "rewards": rng.normal(size=40),
        "terminals": np.arange(40) % 4 == 3,
    }


def expected_values(model, log):
    parts = (log[name][None] for name in ("observations", "rewards", "next_observations"))
    context = td.Transitions(*parts, 0.9 * ~log["terminals"]).to(torch.float32)
    return model.eval()(context, context.states[:, ::4])[0].detach().numpy()


def test_evaluate_runs_the_module_of_the_seed_without_its_dropout(tmp_path):
    run, log = pretrain(Own(), CHAINS, RECIPE, seeds=[0, 1]), short_log()
    result = tdformer.evaluate(log, 0.9, weights=run, seed=1, quick=True)
    assert run.models[1].training
    expected, starts = expected_values(run.models[1], log), log["observations"][::4]
    assert (result.method, result.depth) == ("own", None)
    assert result.value == pytest.approx(expected.mean(), abs=1e-6)
    assert result.as_module()(torch.tensor(starts)).numpy() == pytest.approx(expected, abs=1e-6)
    with pytest.raises(InputError, match="no code"):
        result.save(tmp_path / "result")
    assert list(tmp_path.iterdir()) == []


def test_a_standard_transformer_s_checkpoint_gives_a_result_that_is_saved(tmp_path):
    path, log = tmp_path / "run", short_log()
    model = pretrain(StandardTransformer(2, 1), CHAINS, RECIPE, checkpoint=path).models[0]
    tdformer.evaluate(log, 0.9, weights=path, quick=True).save(tmp_path / "result")
    result = tdformer.load_result(tmp_path / "result")
    assert (result.method, result.depth) == ("standard", 1)
    predicted = result.predict(log["observations"][::4])
    assert predicted == pytest.approx(expected_values(model, log), abs=1e-5)


@pytest.mark.parametrize(
    ("options", "columns", "message"),
    [
        ({"weights": Own()}, 3, "states of 3 columns"),
        ({"weights": Own(), "depth": 2}, 2, "its own depth"),
        ({"weights": Own(), "method": "cot"}, 2, "a model of your own"),
        ({"weights": QLearningTransformer(2, 1, actions=2)}, 2, "without actions"),
        ({"weights": Own().state_dict()}, 2, r"torch\.nn\.Module"),
    ],
)
def test_evaluate_refuses_what_it_cannot_run(options, columns, message):
    with pytest.raises(InputError, match=message):
        tdformer.evaluate(short_log(columns), 0.9, quick=True, **options)
