import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.stats import ortho_group
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Ridge

from skot import PerturbedMartingaleDRO, worst_case_risk
from tests.robust.problems import make_regression_data

seeds = st.integers(0, 10**6)
data = st.builds(make_regression_data, st.integers(4, 60), st.integers(2, 12), seeds)
rhos = st.floats(-4, 1).map(lambda power: 10**power)
epsilons = st.one_of(st.sampled_from([0.0, np.inf]), rhos)


@given(data, rhos, epsilons, st.floats(1, 10))
def test_risk_grows_with_each_limit(data, rho, epsilon, factor):
    model = Ridge().fit(*data)
    risk = worst_case_risk(model, *data, rho=rho, epsilon=epsilon) * (1 - 1e-12)
    assert worst_case_risk(model, *data, rho=factor * rho, epsilon=epsilon) >= risk
    assert worst_case_risk(model, *data, rho=rho, epsilon=factor * epsilon) >= risk


@given(data, rhos, epsilons, seeds, st.floats(-5, 5))
def test_fit_is_equivariant_to_similarity_transforms(data, rho, epsilon, seed, power):
    (X, y), scale = data, 10**power
    Z = scale * (X @ ortho_group.rvs(X.shape[1], random_state=seed) + 100)
    moved = PerturbedMartingaleDRO(rho * scale**2, epsilon * scale).fit(Z, y / scale + 5)
    expected = PerturbedMartingaleDRO(rho, epsilon).fit(X, y).predict(X)
    assert_allclose((moved.predict(Z) - 5) * scale, expected, atol=1e-6)


@given(data, rhos, epsilons, seeds)
def test_weights_are_repeats(data, rho, epsilon, seed):
    X, y = data
    counts = np.random.default_rng(seed).integers(0, 4, len(y)) + (np.arange(len(y)) == 0)
    weighted = PerturbedMartingaleDRO(rho, epsilon).fit(X, y, counts)
    repeated = PerturbedMartingaleDRO(rho, epsilon).fit(X.repeat(counts, 0), y.repeat(counts))
    assert_allclose(weighted.predict(X), repeated.predict(X), atol=1e-6)


@given(data, rhos, epsilons, st.integers(1, 4))
def test_dual_bound_never_exceeds_any_risk(data, rho, epsilon, max_iter):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        early = PerturbedMartingaleDRO(rho, epsilon, max_iter=max_iter).fit(*data)
    assert all(warning.category is ConvergenceWarning for warning in caught)
    best = PerturbedMartingaleDRO(rho, epsilon).fit(*data)
    risk = worst_case_risk(best, *data, rho=rho, epsilon=epsilon)
    assert early.objective_ - early.dual_gap_ <= risk * (1 + 1e-10)
    if caught:
        assert early.dual_gap_ > 1e-10 * early.objective_
    else:
        assert early.objective_ == pytest.approx(risk, rel=1e-9)
