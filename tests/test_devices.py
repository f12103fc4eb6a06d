"""Another device gives the CPU's answers: a GPU if there is one, and always a stand-in."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

import tdformer
from tdformer.evaluation import estimator, selection
from tdformer.evaluation.piecewise import kernel_sums
from tdformer.pretraining import pretrain
from tests.processes import autoregression
from tests.second_device import DEVICE, SecondDevice
from tests.test_pretraining import SMALL, assert_equal, episodic, every_model, weights

LOG = autoregression(40, 10) | {"actions": np.arange(400) % 3 % 2}
STATES = LOG["observations"][:50]


@pytest.fixture(params=["stand-in", "cuda"])
def on_device(request, monkeypatch):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    monkeypatch.setattr(selection, "_FINAL_CENTRES", 300)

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
    [{}, {"horizon": 5}, {"method": "kernel"}, {"policy": lambda x: (x[:, 0] > 0).astype(int)}],
    ids=["default", "horizon", "layers", "policy"],
)
def test_evaluation_in_one_piece(on_device, options):
    assert_same_on(on_device, lambda device: tdformer.evaluate(LOG, 0.9, device=device, **options))


@pytest.mark.parametrize(("float32_from", "tolerance"), [(10**9, 1e-6), (0, 2e-3)])
def test_evaluation_in_pieces(on_device, monkeypatch, tmp_path, float32_from, tolerance):
    monkeypatch.setattr(estimator, "ONE_PIECE", 0)
    monkeypatch.setattr(kernel_sums, "_ROWS_FOR_FLOAT32", float32_from)

    def work(device):
        result = tdformer.evaluate(LOG, 0.9, start_states=STATES, device=device)
        return result.update(autoregression(seed=1), device=device)

    assert_same_on(on_device, work, tolerance).save(tmp_path / "result")


@every_model
def test_pretraining(on_device, build, tmp_path):
    def work(device):
        saved = tmp_path / str(device)
        return pretrain(build(3, 3), episodic, SMALL, checkpoint=saved, device=device).models[0]

    assert_equal(weights(on_device(work)), weights(work("cpu")), 1e-7)


def test_the_stand_in_refuses_what_a_gpu_would():
    with SecondDevice(), pytest.raises(AssertionError, match="two devices"):
        torch.ones(2, device=DEVICE) + torch.ones(2)


def test_a_device_that_is_absent_is_refused():
    with pytest.raises(tdformer.InputError, match=r"'cuda:99' cannot be used here.*Give 'cpu'"):
        tdformer.evaluate(LOG, 0.9, device="cuda:99")
