"""A user's module is trained as it was written."""

import pickle

import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, softplus
from sklearn.base import clone
from sklearn.linear_model import LinearRegression
from torch import nn

from skot import PerturbedMartingaleDRO, PerturbedMartingaleDROClassifier
from tests.robust.problems import make_regression_data

X, y = make_regression_data(60)
QUICK = {"rho": 1e-3, "epsilon": 0.01, "learning_rate": 0.05, "random_state": 0}


def make_network(first_layer=None):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(first_layer or nn.Linear(3, 8), nn.ELU(), nn.Linear(8, 1))


class StridedLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.full((3, 2), 0.1)[:, :1])

    def forward(self, x):
        return x @ self.weight


class FourierFilter(nn.Linear):
    def __init__(self):
        super().__init__(3, 1)
        self.gain = nn.Parameter(torch.full((2,), 1 + 1j))

    def forward(self, x):
        return super().forward(torch.fft.irfft(torch.fft.rfft(x) * self.gain, n=3))


MODULES = {
    "lazy": lambda: make_network(nn.LazyLinear(8)),
    "scripted": lambda: torch.jit.script(make_network()),
    "parametrized": lambda: make_network(nn.utils.parametrizations.weight_norm(nn.Linear(3, 8))),
    "in-place": lambda: nn.Sequential(nn.LeakyReLU(0.9, inplace=True), nn.Linear(3, 1)),
    "strided": StridedLinear,
    "complex": FourierFilter,
}


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("kind", MODULES)
@pytest.mark.slow
def test_module_trains_after_clone_and_pickles(kind):
    model = clone(PerturbedMartingaleDRO(module=MODULES[kind](), **QUICK)).fit(X, y)
    assert model.score(X, y) > 0.95 * LinearRegression().fit(X, y).score(X, y)
    restored = pickle.loads(pickle.dumps(model))
    assert_array_equal(restored.predict(X), model.predict(X))
    assert_array_equal(restored.to_torch()(torch.tensor(X)).detach()[:, 0], model.predict(X))


def test_pretrained_module_starts_from_its_own_predictions():
    rows, targets = 30 * X + 100, 50 * y + 300
    reference, module = LinearRegression().fit(rows, targets), nn.Linear(3, 1)
    module.weight.data[0], module.bias.data[0] = torch.tensor(reference.coef_), reference.intercept_
    model = PerturbedMartingaleDRO(0, 0, module=module, learning_rate=1e-9).fit(rows, targets)
    assert_allclose(model.predict(rows), reference.predict(rows), atol=0.01)


@pytest.mark.parametrize(
    ("activation", "function"), [(nn.Softplus, lambda z: 100 * softplus(z)), (nn.Sigmoid, expit)]
)
@pytest.mark.slow
def test_output_range_is_preserved(activation, function):
    targets = function(X[:, 0] - X[:, 0].mean())
    model = PerturbedMartingaleDRO(
        module=lambda d, k: nn.Sequential(nn.Linear(d, k), activation()), **QUICK
    ).fit(X, targets)
    assert model.score(X, targets) > 0.95
    assert 0 <= model.predict(100 * X).min() < 1e-3


def test_frozen_layers_keep_their_statistics_and_their_input():
    module = nn.Sequential(nn.BatchNorm1d(3).requires_grad_(False), nn.Linear(3, 1))
    module[0].running_mean.fill_(0.5)
    fitted = PerturbedMartingaleDRO(module=module, **QUICK).fit(X, y).to_torch()
    assert (fitted.model[0].running_mean == 0.5).all()
    assert not fitted.center.any()
    assert (fitted.level.item(), fitted.unit.item()) == (0, 1)


def test_factory_result_is_copied():
    module = make_network()
    first = PerturbedMartingaleDRO(module=lambda *_: module, **QUICK).fit(X, y)
    expected = first.predict(X)
    clone(first).fit(X, -y)
    assert_array_equal(first.predict(X), expected)


def test_probabilities_are_refused_behind_other_layers():
    module = nn.Sequential(nn.Linear(3, 1), nn.Sigmoid(), nn.Unflatten(1, (1, 1)), nn.Flatten())
    with pytest.raises(ValueError, match="logits"):
        PerturbedMartingaleDROClassifier(module=module).fit(X, y > y.mean())


def test_exported_module_converts_integer_input():
    model = PerturbedMartingaleDRO(0.1).fit(X, y)
    assert_allclose(
        model.to_torch()(torch.tensor([[1, 2, 3]])).detach()[0], model.predict([[1, 2, 3]])
    )
