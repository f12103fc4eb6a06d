"""Torch modules in every form, against calls of the module itself."""

import threading
import warnings

import cloudpickle
import numpy as np
import pytest
import torch
from torch import nn

import tdformer
from tdformer import InputError
from tdformer.policies.adapters.compiled import portable
from tdformer.policies.calling import UserPolicy
from tdformer.support.devices import full_precision
from tests.helpers.decisions import table_log
from tests.helpers.second_device import DEVICE, SecondDevice
from tests.policies.common import ask

pytestmark = pytest.mark.filterwarnings(r"ignore:.*torch\.jit")

STATES = np.linspace(-1, 1, 10).reshape(5, 2)
EXAMPLE = torch.zeros(2, 2)
FORMS = {
    "scripted": torch.jit.script,
    "traced": lambda module: torch.jit.trace(module, EXAMPLE),
    "frozen": lambda module: torch.jit.freeze(torch.jit.script(module)),
    "traced function": lambda module: torch.jit.trace(lambda x: module(x), EXAMPLE),
    "any rows": lambda module: torch.export.export(
        module, (EXAMPLE,), dynamic_shapes=[{0: torch.export.Dim("rows")}]
    ).module(),
    "two rows": lambda module: torch.export.export(module, (EXAMPLE,)).module(),
    "program": lambda module: torch.export.export(module, (EXAMPLE[:1],)),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_compiled_module_acts_as_its_source_here_and_in_another_process(form):
    module = nn.Sequential(nn.Linear(2, 3), nn.Dropout(), nn.Tanh()).eval().requires_grad_(False)
    expected = pytest.approx(module(torch.tensor(STATES).float()).numpy(), abs=1e-6)
    compiled = FORMS[form](module)
    assert ask(compiled, STATES) == expected
    assert ask(cloudpickle.loads(cloudpickle.dumps(portable(compiled))), STATES) == expected
    sent = cloudpickle.loads(cloudpickle.dumps(UserPolicy(compiled)))
    assert sent(STATES, np.random.default_rng(0)) == expected
    with pytest.raises(InputError, match="Name the columns"):
        ask(compiled, np.zeros((5, 3)))


def test_a_scripted_module_is_called_in_evaluation_mode_and_on_ids():
    table = nn.Embedding.from_pretrained(torch.eye(3))
    scripted = torch.jit.script(nn.Sequential(table, nn.Dropout()))
    assert ask(scripted, [[2], [0]]).tolist() == [[0, 0, 1], [1, 0, 0]]
    assert scripted.training


class Summing(nn.Module):
    def forward(self, x, memory: torch.Tensor | None = None):
        total = x if memory is None else x + memory
        return total, total


class Keeping(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def forward(self, x):
        self.total += x[0]
        return x + self.total


class Forgetting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(2, 1)

    def forward(self, x):
        return self.layer(x)[0]


def test_a_scripted_module_carries_a_memory_or_is_refused():
    policy, rng = UserPolicy(torch.jit.script(Summing())), np.random.default_rng(0)
    _, memory = policy.step(STATES, None, rng)
    assert policy.step(STATES, memory, rng)[0].numpy() == pytest.approx(2 * STATES)
    with pytest.raises(InputError, match="changes its own buffers"):
        ask(torch.jit.script(Keeping()), STATES)
    with pytest.raises(InputError, match="without its memory"):
        ask(torch.jit.script(Forgetting()), STATES)


def test_a_file_that_could_hold_code_is_not_opened(run):
    refused = run("collect", "Pendulum-v1", "--policy", "actor.pt")
    assert (refused.status, "module:name" in refused.err) == (2, True)


class Gain(nn.Module):
    def __init__(self, gain):
        super().__init__()
        self.register_buffer("steps", gain.long())
        self.register_buffer("gain", gain)

    def forward(self, x):
        return x @ self.gain


def test_a_module_with_only_buffers_gets_inputs_of_their_type_on_their_device():
    with SecondDevice():
        module = Gain(torch.ones(2, 1, dtype=torch.float64).to(DEVICE))
        found = ask(module, STATES)
    assert found[:, 0] == pytest.approx(STATES.sum(axis=1), abs=1e-12)


def safe_actor(distribution, bound, mode="RANDOM"):
    with warnings.catch_warnings(action="ignore"):
        from tensordict.nn import InteractionType, TensorDictModule
        from torchrl import data, modules

    return modules.ProbabilisticActor(
        TensorDictModule(lambda x: (x, torch.ones_like(x)), ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        spec=data.Bounded(-bound, bound, (1,)),
        safe=True,
        distribution_class=getattr(modules, distribution),
        default_interaction_type=InteractionType[mode],
    )


def test_a_safe_torchrl_actor_stays_in_its_bounds_and_keeps_only_a_true_density():
    zeros, rng = np.zeros((2000, 1)), np.random.default_rng(0)
    clipped = ask(safe_actor("IndependentNormal", 1.0), zeros)
    assert np.abs(clipped).max() == 1
    assert np.mean(np.abs(clipped) == 1) == pytest.approx(0.317, abs=0.04)
    assert np.array_equal(clipped, ask(safe_actor("IndependentNormal", 1.0), zeros))
    modal = safe_actor("IndependentNormal", 1.0, "DETERMINISTIC")
    assert ask(modal, [[3.0], [0.5]]).tolist() == [[1], [0.5]]
    actors = [("IndependentNormal", 1.0), ("TanhNormal", 0.5), ("TanhNormal", 1.0)]
    densities = [UserPolicy(safe_actor(*each)).has_density(zeros, rng) for each in actors]
    assert densities == [False, False, True]


@pytest.fixture
def matmul():
    backends = torch.backends
    yield backends.cuda.matmul
    torch.set_float32_matmul_precision("highest")
    for each in (backends, backends.cuda.matmul, backends.mkldnn.matmul):
        each.fp32_precision = "none"


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch.backends.cuda.matmul, "allow_tf32", True),
        (torch.backends.cuda.matmul, "fp32_precision", "tf32"),
        (torch.backends, "fp32_precision", "tf32"),
    ],
    ids=["flag", "backend", "all"],
)
def test_tf32_is_off_during_the_work_and_the_callers_again_after_it(owner, name, value, matmul):
    seen = set()

    def policy(observations):
        seen.add(matmul.allow_tf32)
        return np.zeros(len(observations), int)

    setattr(owner, name, value)
    tdformer.evaluate(table_log(episodes=10), 0.9, policy=policy)
    assert (seen, getattr(owner, name), matmul.fp32_precision) == ({False}, value, "tf32")


def test_tf32_stays_off_until_the_last_thread_is_done(matmul):
    inside, may_leave = threading.Event(), threading.Event()

    def work():
        with full_precision():
            inside.set()
            may_leave.wait()

    torch.set_float32_matmul_precision("medium")
    thread = threading.Thread(target=work)
    with full_precision():
        thread.start()
        inside.wait()
    meanwhile = torch.get_float32_matmul_precision()
    may_leave.set()
    thread.join()
    assert (meanwhile, torch.get_float32_matmul_precision()) == ("highest", "medium")
