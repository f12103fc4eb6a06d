"""Another device gives the CPU's answers: a GPU if there is one, and always a stand-in."""

from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch

import tdformer
from tdformer.models import AdaptiveTDTransformer, SoftmaxTDTransformer
from tdformer.pretraining import pretrain, training
from tests.helpers.decisions import steering
from tests.helpers.processes import autoregression
from tests.helpers.second_device import DEVICE, SecondDevice
from tests.helpers.tuned import LEAST, MODEST, in_pieces_of
from tests.pretraining.test_pretrain import SMALL, assert_equal, episodic, every_model, weights

LOG = autoregression(40, 10) | {"actions": np.arange(400) % 3 % 2}
STATES = LOG["observations"][:50]
# The stand-in handles each operation in Python, and every step of training has the same ones.
BRIEF = LEAST.but(training=(50, 50), short_training=50)


@pytest.fixture(params=["stand-in", "cuda"])
def on_device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")

    def on_device(work):
        with nullcontext() if request.param == "cuda" else SecondDevice() as stand_in:
            outcome = work(device=DEVICE if stand_in else "cuda")
        assert not stand_in or stand_in.operations > 10
        return outcome

    return on_device


def assert_same_on(on_device, work, tolerance=1e-6):
    ours, theirs = work(device="cpu"), on_device(work)
    assert theirs.interval == pytest.approx(ours.interval, rel=tolerance)
    assert theirs.predict(STATES) == pytest.approx(ours.predict(STATES), abs=10 * tolerance)
    return theirs


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"horizon": 5},
        {"method": "kernel"},
        {"policy": lambda x: (x[:, 0] > 0).astype(int), "estimator": "td"},
    ],
    ids=["default", "horizon", "layers", "policy"],
)
def test_evaluation_in_one_piece(on_device, options):
    assert_same_on(on_device, partial(BRIEF.evaluate, LOG, 0.9, **options))


@pytest.mark.parametrize(
    ("sample_rows", "tolerance"), [(10**9, 1e-6), (90, 2e-3)], ids=["sums", "layers"]
)
def test_evaluation_in_pieces(on_device, tmp_path, sample_rows, tolerance):
    tuned = BRIEF.but(sizes=in_pieces_of(256), sample_rows=sample_rows)

    def work(device):
        result = tuned.evaluate(LOG, 0.9, start_states=STATES, device=device)
        return result.update(autoregression(seed=1), device=device)

    assert_same_on(on_device, work, tolerance).save(tmp_path / "result")


def test_the_model_gives_nearly_the_same_answer(on_device):
    """Training magnifies the differences in rounding."""
    log = steering(discrete=True, episodes=30)
    log["terminated"] = log["truncated"] & (log["next_state"] > 0)
    log["truncated"] &= ~log["terminated"]
    work = partial(
        BRIEF.evaluate, log, 0.7, policy=lambda x: 1 - 2 * (x[:, 0] > 0), estimator="model"
    )
    assert on_device(work).value == pytest.approx(work(device="cpu").value, rel=0.03)


def test_weights_and_a_warped_column(on_device):
    log = LOG | {"propensity": np.full(400, 0.5), "observations": LOG["observations"].copy()}
    log["observations"][390, 0] = 1e5
    options = {"policy": lambda x: (x[:, 0] > 0).astype(int), "estimator": "doubly-robust"}
    assert_same_on(on_device, partial(BRIEF.evaluate, log, 0.5, **options))


def test_a_comparison_in_pieces(on_device):
    log, tuned = (
        steering(discrete=False, episodes=20),
        BRIEF.but(sizes=in_pieces_of(256)),
    )
    policies = {"column": "new", "far": lambda x: 3 + x}
    log["new"] = -0.5 * log["state"]
    work = partial(tuned.compare, log, 0.9, policies, by="state", estimator="td")
    ours, theirs = work(device="cpu").results, on_device(work).results
    for name, result in ours.items():
        assert theirs[name].interval == pytest.approx(result.interval, rel=1e-5)


@pytest.mark.parametrize("policy", [None, lambda x: (x[:, 0] > 0).astype(int)])
def test_a_batch_moves_once_and_sums_and_solves_stay_on_the_device(policy):
    with SecondDevice() as device:
        MODEST.but(short_training=50).evaluate(
            LOG, 0.9, policy=policy, estimator="td", device=DEVICE
        )
    tokens, features = 440, max(size for size, _ in device.solved)
    assert device.arrived.count(((tokens,), torch.bool)) == 1
    assert {place for size, place in device.solved if size == features} == {DEVICE}
    # All that is that large and comes back is the logging policy's sums, for `update`.
    squares = [shape for shape, _ in device.left if shape[-2:] == (features, features)]
    assert squares == ([] if policy else [(1, features, features)])


@every_model
def test_pretraining(on_device, build, tmp_path):
    def work(device):
        saved = tmp_path / str(device)
        return pretrain(build(3, 3), episodic, SMALL, checkpoint=saved, device=device).models[0]

    assert_equal(weights(on_device(work)), weights(work("cpu")), 1e-7)


def test_pretraining_asks_for_float64_only_where_the_model_needs_it(monkeypatch):
    def without_float64(name, dtype):
        raise tdformer.InputError(f"asked for {dtype}")

    monkeypatch.setattr(training, "usable_device", without_float64)
    for model, needed in (
        (AdaptiveTDTransformer(dtype=torch.float32), "float64"),
        (SoftmaxTDTransformer(3, 3, dtype=torch.float32), "float32"),
    ):
        with pytest.raises(tdformer.InputError, match=needed):
            pretrain(model, episodic, SMALL, device="mps")


def test_the_stand_in_refuses_what_a_gpu_would():
    with SecondDevice(), pytest.raises(AssertionError, match="two devices"):
        torch.ones(2, device=DEVICE) + torch.ones(2)


def test_a_device_that_is_absent_is_refused():
    with pytest.raises(tdformer.InputError, match=r"'cuda:99' cannot be used here.*Give 'cpu'"):
        tdformer.evaluate(LOG, 0.9, device="cuda:99")
