"""`StandardTransformer`: what each output may depend on."""

from dataclasses import replace

import pytest
import torch

from tdformer.models import StandardTransformer
from tests.helpers.contexts import assert_equal
from tests.models.test_q_learning import with_actions


def built(actions=None):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return StandardTransformer(3, 2, actions=actions, width=8, heads=2, dtype=torch.float64)


def test_one_pass_gives_the_answer_from_every_prefix():
    model, (context, _) = built(actions=3), with_actions(0, batch=(2,))
    queries = torch.stack([context.states, context.next_states], dim=2)
    one_by_one = [model(context[:, : t + 1], queries[:, t]) for t in range(12)]
    assert_equal(model.stepwise(context, queries), torch.stack(one_by_one, dim=1))


def test_without_actions_counts_are_repeats_in_any_order():
    model, (context, queries) = built(), with_actions(0)
    rows = torch.arange(12).repeat_interleave(context.counts.long()).flip(0)
    assert_equal(model(context, queries), model(replace(context[rows], counts=1), queries))


@pytest.mark.parametrize("actions", [None, 3])
def test_tasks_queries_and_padding_do_not_affect_an_output(actions):
    model, (context, queries) = built(actions), with_actions(0, batch=(2, 2))
    padded = replace(context, counts=context.counts * (torch.arange(12) < 9))
    assert_equal(model(padded, queries)[1, 0, :2], model(context[1, 0, :9], queries[1, 0, :2]))


def test_it_reads_the_actions():
    model, (context, queries) = built(actions=3), with_actions(0)
    others = replace(context, actions=(context.actions + 1) % 3)
    assert (model(context, queries) - model(others, queries)).abs().max() > 1e-3
