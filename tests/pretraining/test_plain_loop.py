"""Pretraining modules that are not tdformer's own, against the plain loop."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from tdformer import InputError, td
from tdformer.models import ChainOfThoughtTDTransformer, KernelTDTransformer, LinearTDTransformer
from tdformer.pretraining import pretrain
from tdformer.pretraining.starts import started
from tests.helpers.contexts import assert_equal
from tests.pretraining.test_pretrain import CHAINS, SMALL, small_blocks, train_plainly, weights  # noqa: F401


class Standard(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embed, self.read = nn.Linear(7, 8), nn.Linear(8, 1)
        self.block = nn.TransformerDecoderLayer(8, 2, 16, dropout, batch_first=True)
        self.double()

    def forward(self, context, queries):
        tokens = torch.cat([context.states, context.next_states, context.rewards[..., None]], -1)
        asked = self.embed(nn.functional.pad(queries, (0, 4)))
        return self.read(self.block(asked, self.embed(tokens)))[..., 0]


class Learnable(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(3, 2, dtype=torch.float64)

    def forward(self, left, right):
        return td.GaussianKernel()(self.project(left), self.project(right))


class Scaled(LinearTDTransformer):
    """With a dimension of seeds, `gains.sum()` would add up all of theirs."""

    def __init__(self):
        super().__init__(3, 2)
        self.gains = nn.Parameter(torch.ones(2, dtype=torch.float64))

    def forward(self, context, queries):
        return self.gains.sum() * super().forward(context, queries)


class Thinking(ChainOfThoughtTDTransformer):
    pass


BUILDERS = [
    Standard,
    Scaled,
    lambda: KernelTDTransformer(3, 2, kernel=Learnable()),
    lambda: Thinking(3, 2),
]


def built(build):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build()


@pytest.mark.parametrize("build", BUILDERS)
def test_each_seed_trains_as_a_plain_loop_would(build):
    draws, recipe, model = [], replace(SMALL, start_scale=0.3), built(build)

    def recorded(*arguments):
        draws.append(CHAINS(*arguments))
        return draws[-1]

    start, before = started(model, 0.3, seed=2), weights(model).clone()
    trained = pretrain(model, recorded, recipe, seeds=[7, 2]).models[2]
    assert torch.equal(weights(model), before)
    assert (weights(trained) - weights(start)).abs().max() > 1e-3
    assert_equal(weights(trained), weights(train_plainly(start, draws[1], recipe)), 1e-6)


def test_a_block_is_drawn_at_its_own_scale():
    model = built(BUILDERS[2])
    trained = pretrain(model, CHAINS, replace(SMALL, learning_rate=1e-12)).models[0]
    assert 0.2 < weights(trained.kernel).abs().max() < 3**-0.5  # as nn.Linear(3, 2) draws them
    assert trained.step_sizes.abs().max() < 0.2


def test_dropout_depends_on_the_seed_alone():
    model, recipe = built(lambda: Standard(0.5)), replace(SMALL, windows=1, steps_per_task=1)
    recipe, state = replace(recipe, held_out=4), torch.get_rng_state()
    alone, among = (pretrain(model, CHAINS, recipe, seeds=x).models[2] for x in ([2], [7, 2]))
    assert torch.equal(state, torch.get_rng_state())
    # A key's bias has no gradient but rounding, which Adam magnifies.
    assert_equal(weights(alone), weights(among), 1e-9)


def test_a_wrong_shape_is_refused():
    model = built(Standard)
    model.register_forward_hook(lambda _, __, values: values[..., None])
    with pytest.raises(InputError, match="one value for each"):
        pretrain(model, CHAINS, SMALL)
