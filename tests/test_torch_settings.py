"""Devices, the caller's global settings, and NumPy scalars."""

import contextlib
from functools import partial

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import make_regression

from skot import ICNNTransport, PerturbedMartingaleDRO, PerturbedMartingaleDROClassifier
from tests import stand_in_device

X, y = make_regression(80, 3, noise=10, random_state=0)
y /= y.std()
X[:, 2] = X[:, 2] > np.median(X[:, 2])
QUICK = {"max_iter": 12, "batch_size": 16, "random_state": 0}
ESTIMATORS = [
    ICNNTransport((4, 4), conditions=[2], **QUICK),
    ICNNTransport((4,), solver="minimax", n_inner=1, **QUICK),
    PerturbedMartingaleDRO(0.1, 0.5, solver="torch", **QUICK),
    PerturbedMartingaleDRO(0.1, 0.1, module=torch.nn.Linear, **QUICK),
    PerturbedMartingaleDROClassifier(0.1, 0.1, hidden_layer_sizes=(4,), **QUICK),
]


def compute_outputs(estimator, **changes):
    estimator = clone(estimator).set_params(**changes)
    if isinstance(estimator, ICNNTransport):
        weight = 1 + 20 * (np.arange(80) < 3)  # these rows come twice in a batch
        estimator.fit(X, X_target=X**3, target_weight=weight)
        return np.r_[estimator.transform(X).ravel(), estimator.loss_curve_]
    if hasattr(estimator, "predict_proba"):
        return estimator.fit(X, y > y.mean()).predict_proba(X)
    return estimator.fit(X, y).predict(X)


@pytest.mark.parametrize("estimator", ESTIMATORS)
@pytest.mark.slow
def test_float32_only_device_matches_cpu(estimator, monkeypatch):
    # The name that the stand-in borrows has neither autocast nor fused steps.
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    monkeypatch.setattr(torch, "inference_mode", lambda mode=True: torch.set_grad_enabled(not mode))
    adam = torch.optim.AdamW
    monkeypatch.setattr(
        torch.optim, "AdamW", lambda *args, fused, **options: adam(*args, **options)
    )
    expected = compute_outputs(estimator)
    with stand_in_device.StandInDevice() as device:
        actual = compute_outputs(estimator, device=stand_in_device.NAME)
    assert device.n_operations > 100
    assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_cuda_matches_cpu(estimator):
    assert_allclose(
        compute_outputs(estimator, device="cuda"), compute_outputs(estimator), atol=1e-2
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("target", ["normal", "barycenter"])
def test_cuda_inference_matches_cpu(target):
    rows = np.tile(np.c_[np.round(2 * X[:, 0]), X[:, 1:]], (30, 1))
    precision = torch.backends.cuda.matmul.fp32_precision
    transport = ICNNTransport(conditions=[2], target=target, device="cuda", random_state=0)
    on_device = torch.tensor(rows, device="cuda")
    moved = transport.fit(on_device[:80]).transform(on_device)
    assert torch.backends.cuda.matmul.fp32_precision == precision
    assert_allclose(transport.to_torch().cuda()(on_device).cpu(), moved, atol=1e-8)
    actual = transport.inverse_transform(moved), transport.score(rows)
    transport.set_params(device="cpu")
    assert_allclose(moved, transport.transform(rows), atol=1e-8)
    assert_allclose(actual[0], transport.inverse_transform(moved), atol=1e-6)
    assert actual[1] == pytest.approx(transport.score(rows), abs=1e-4)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_fit_ignores_default_device_and_autocast(estimator):
    expected = compute_outputs(estimator)
    for setting in partial(torch.device, "meta"), partial(torch.autocast, "cpu", torch.bfloat16):
        with setting():
            assert_array_equal(compute_outputs(estimator), expected)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_numpy_scalar_parameters_equal_builtins(estimator):
    scalars = {
        k: np.array(v)[()] for k, v in estimator.get_params().items() if isinstance(v, int | float)
    }
    assert_array_equal(compute_outputs(estimator, **scalars), compute_outputs(estimator))
