import copy
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from sklearn.datasets import load_iris
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss
from torch import nn

from skot import PerturbedMartingaleDRO, PerturbedMartingaleDROClassifier, worst_case_risk
from skot.datasets import make_ring
from tests.robust.problems import REGIMES, make_regression_data

pytestmark = pytest.mark.slow


def make_dropout_network(n_features, n_outputs):
    layers = nn.Linear(n_features, 16), nn.BatchNorm1d(16), nn.ELU(), nn.Dropout(0.2)
    return nn.Sequential(*layers, nn.Linear(16, n_outputs))


class ConstantModule(nn.Module):
    def __init__(self, n_features, n_outputs):
        super().__init__()
        self.level = nn.Parameter(torch.zeros(n_outputs))

    def forward(self, x):
        return self.level.expand(len(x), -1)


@pytest.mark.parametrize(("rho", "epsilon"), REGIMES)
def test_general_adversary_is_exact_on_a_linear_module(rho, epsilon):
    X, y = make_regression_data()
    model = PerturbedMartingaleDRO(
        rho, epsilon, module=nn.Linear, learning_rate=0.1, random_state=0
    )
    best = PerturbedMartingaleDRO(rho, epsilon).fit(X, y).objective_
    assert model.fit(X, y).objective_ == pytest.approx(best, rel=4e-3)


def test_transport_penalty_has_its_closed_form():
    X, y = make_regression_data()
    model = PerturbedMartingaleDRO(epsilon=0.2, transport_penalty=5.0, random_state=0).fit(X, y)

    def compute_penalized_loss(theta):
        size, s = np.abs(y - X @ theta[:-1] - theta[-1]), np.linalg.norm(theta[:-1])
        move = np.minimum(0.2, s * size / max(5 - s * s, 1e-9))
        return np.mean((size + s * move) ** 2 - 5 * move**2)

    actual = np.r_[model.coef_, model.intercept_]
    assert model.objective_ == pytest.approx(compute_penalized_loss(actual), rel=1e-5)
    assert model.objective_ == pytest.approx(
        minimize(compute_penalized_loss, actual + 0.05).fun, rel=1e-3
    )


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize("class_weight", [None, "balanced", {0: 5}])
@pytest.mark.filterwarnings("ignore:'C' was deprecated")  # the peer's, from scikit-learn 1.10
def test_without_an_adversary_the_classifier_is_logistic_regression(class_count, class_weight):
    X, y = make_regression_data(200)
    y = np.digitize(
        y + np.random.default_rng(5).normal(size=200), np.quantile(y, [0.3, 0.8])[: class_count - 1]
    )
    actual = PerturbedMartingaleDROClassifier(
        0, solver="torch", class_weight=class_weight, random_state=0
    ).fit(X, y)
    expected = LogisticRegression(C=1e9, class_weight=class_weight, tol=1e-8).fit(X, y)
    assert actual.coef_.shape == expected.coef_.shape
    assert_allclose(actual.predict_proba(X), expected.predict_proba(X), atol=2e-3)


def test_robust_training_lowers_the_worst_case():
    X, y = make_ring(200, random_state=0)
    plain, robust = (
        PerturbedMartingaleDROClassifier(rho, 0.3, hidden_layer_sizes=(16, 16), random_state=0).fit(
            X, y
        )
        for rho in (0, 0.2)
    )
    X, y = make_ring(300, random_state=1)
    assert min(plain.score(X, y), robust.score(X, y)) > 0.97
    risks = [worst_case_risk(model, X, y, rho=0.2, epsilon=0.3) for model in (plain, robust)]
    assert risks[1] < 0.6 * risks[0]


def test_mlp_learns_a_curve_in_any_units():
    X = np.random.default_rng(0).uniform(-2, 2, (100, 2))
    y = np.sin(2 * X[:, 0]) + X[:, 1] ** 2
    model = PerturbedMartingaleDRO(1e-3, 0.01, hidden_layer_sizes=(32, 32), random_state=0)
    expected = model.fit(X, y).predict(X)
    assert model.score(X, y) > 0.97
    model.set_params(rho=1e9, epsilon=1e4).fit(1e6 * X + 1.7e9, 1e-9 * y)
    assert_allclose(1e9 * model.predict(1e6 * X + 1.7e9), expected, atol=0.02)


def test_attack_preserves_batch_norm_and_global_state():
    X, y = make_regression_data(30)
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    model = PerturbedMartingaleDRO(module=make_dropout_network, random_state=0).fit(X, y)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.get_num_threads() == threads
    expected = model.predict(X)
    worst_case_risk(model, X, y, rho=1, epsilon=0.5)
    assert model.to_torch().model[1].num_batches_tracked == model.n_iter_
    assert_array_equal(model.predict(X), expected)
    with torch.random.fork_rng(), torch.inference_mode():
        torch.rand(5)
        assert_array_equal(model.fit(X, y).predict(X), expected)
        assert worst_case_risk(model, X, y, rho=1, epsilon=0.5) > model.objective_


def test_module_instance_is_copied():
    X, y = load_iris(return_X_y=True)
    module = nn.Linear(4, 3)
    before = module.weight.detach().clone()
    model = PerturbedMartingaleDROClassifier(module=module, learning_rate=0.05).fit(X, y)
    assert model.score(X, y) > 0.9
    assert torch.equal(module.weight, before)


@pytest.mark.parametrize(("rho", "epsilon"), REGIMES)
def test_zero_gradient_gives_no_nan(rho, epsilon):
    X, y = make_regression_data(10)
    model = PerturbedMartingaleDRO(rho, epsilon, module=ConstantModule).fit(X, y)
    assert model.objective_ == pytest.approx(y.var(), rel=1e-3)


@pytest.mark.parametrize(
    "options", [{}, {"hidden_layer_sizes": (8,)}, {"module": make_dropout_network}]
)
def test_to_torch_works_in_the_users_units(options):
    X, y = make_regression_data(20)
    X, y = 50 * X + 7, 1000 * y
    model = PerturbedMartingaleDRO(random_state=0, **options).fit(X, y)
    rows = torch.tensor(X, requires_grad=True)
    output = model.to_torch()(rows)[:, 0]
    assert_allclose(output.detach(), model.predict(X))
    step = np.array([1e-3, 0, 0])
    slope = (model.predict(X + step) - model.predict(X - step)) / 2e-3
    assert_allclose(torch.autograd.grad(output.sum(), rows)[0][:, 0], slope, rtol=1e-4)


def test_warm_start_resumes_from_previous_network():
    X, y = make_ring(60, random_state=0)
    model = PerturbedMartingaleDROClassifier(
        hidden_layer_sizes=(8,), warm_start=True, random_state=0
    )
    before = log_loss(y, model.fit(X, y).predict_proba(X))
    after = log_loss(y, model.set_params(learning_rate=1e-7).fit(X, y).predict_proba(X))
    assert after == pytest.approx(before, rel=0.01)
    with pytest.raises(ValueError, match="warm_start"):
        model.set_params(hidden_layer_sizes=(9,)).fit(X, y)


@pytest.mark.parametrize("labels", [["no", "yes"], [False, True], np.int32([-4, 7])])
def test_labels_keep_their_dtype_with_singleton_class(labels):
    X = np.r_[np.linspace(0, 1, 9), 5][:, None]
    y = np.asarray(labels)[[0] * 9 + [1]]
    predicted = PerturbedMartingaleDROClassifier(random_state=0).fit(X, y).predict(X)
    assert predicted.dtype == y.dtype
    assert_array_equal(predicted, y)


class Float32OnlyModule(nn.Module):
    """Holds on to float32 in each of the usual ways."""

    def __init__(self, n_features, n_outputs):
        super().__init__()
        self.mixing = torch.eye(n_features)
        self.recurrent, self.last = nn.GRUCell(n_features, 8), nn.Linear(8, n_outputs)

    def forward(self, x):
        return self.last(self.recurrent(x.float() @ self.mixing, torch.zeros(len(x), 8)))


def make_spectral_norm_network(n_features, n_outputs):
    layer = nn.utils.spectral_norm(nn.Linear(n_features, 4))
    return nn.Sequential(layer, nn.Linear(4, n_outputs))


@pytest.mark.parametrize("module", [Float32OnlyModule, make_spectral_norm_network])
def test_float32_only_and_spectral_norm_modules_fit(module):
    X, y = make_regression_data(60)
    model = PerturbedMartingaleDRO(module=module, learning_rate=0.05, random_state=0).fit(X, y)
    assert model.score(X, y) > 0.9 * LinearRegression().fit(X, y).score(X, y)
    for restored_model in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert_array_equal(restored_model.predict(X), model.predict(X))
    assert worst_case_risk(model, X, y, rho=1, epsilon=1) > model.objective_


class MaskedRoot(nn.Linear):
    def forward(self, x):
        return super().forward(torch.where(x > 0, x.sqrt(), x))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (MaskedRoot, "gradient in its input"),
        (nn.Sequential(nn.Linear(4, 3), nn.Softmax(1)), "Softmax"),
    ],
)
def test_invalid_modules_raise_value_error(module, message):
    with pytest.raises(ValueError, match=message):
        PerturbedMartingaleDROClassifier(module=module).fit(*load_iris(return_X_y=True))


def test_warm_start_refuses_another_module():
    X, y = make_regression_data(10)
    model = PerturbedMartingaleDRO(module=nn.Linear(3, 1), warm_start=True).fit(X, y).fit(X, y)
    for module in nn.Linear(3, 1), make_dropout_network:
        with pytest.raises(ValueError, match="module is now another"):
            model.set_params(module=module).fit(X, y)


@pytest.mark.parametrize("options", [{"hidden_layer_sizes": (16,)}, {"module": nn.Linear}])
def test_each_of_many_outputs_is_learned(options):
    X, _ = make_regression_data(40)
    Y = X @ np.random.default_rng(1).normal(size=(3, 40))
    model = PerturbedMartingaleDRO(1e-4, 0.01, learning_rate=0.05, random_state=0, **options)
    assert (np.abs(model.fit(X, Y).predict(X) - Y).mean(0) < 0.1 * Y.std(0)).all()


@pytest.mark.parametrize("ratio", [0, 0.5, 1, 2, np.inf])
@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "quantile", 2, 3])
def test_torch_reaches_the_exact_solvers_risk(loss, ratio):
    """An integer is the number of classes under the log-loss."""
    X, y = make_regression_data(40)
    limits = {"rho": 0.09, "epsilon": 0.3 * ratio}
    if isinstance(loss, int):
        y = np.digitize(y, np.quantile(y, np.arange(1, loss) / loss))
        model = PerturbedMartingaleDROClassifier(**limits)
    else:
        model = PerturbedMartingaleDRO(
            **limits, loss=loss, quantile=0.9 if loss == "quantile" else 0.5
        )
    actual, expected = (
        worst_case_risk(model.set_params(solver=solver, random_state=0).fit(X, y), X, y, **limits)
        for solver in ("torch", "exact")
    )
    assert actual < 1.02 * expected


class DetachedLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x.detach())


def test_module_without_an_input_gradient_is_refused_and_measured_as_a_black_box():
    X, y = make_regression_data()
    with pytest.raises(ValueError, match="no gradient in x"):
        PerturbedMartingaleDRO(module=DetachedLinear).fit(X, y)
    detached, plain = DetachedLinear(3, 1), nn.Linear(3, 1)
    plain.load_state_dict(detached.state_dict())
    actual, expected = (worst_case_risk(m, X, y, rho=1, epsilon=1) for m in (detached, plain))
    assert actual == pytest.approx(expected, rel=1e-3)
