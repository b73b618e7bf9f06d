import numpy as np
import ot
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from sklearn.exceptions import ConvergenceWarning

from skot import ICNNTransport
from skot.datasets import make_checkerboard, make_known_map
from skot.transport.brenier import conjugate
from tests.transport.maps import apply_monotone_map, compute_l2_uvp, draw_normal, fit_transport

pytestmark = pytest.mark.slow

SOURCE, TARGET, TRUE_MAP = make_known_map(2000, random_state=0)
NEW = draw_normal(2000, 2, seed=9)


@pytest.fixture(scope="module", params=["semidual", "minimax"])
def fitted(request):
    return fit_transport(SOURCE, TARGET, solver=request.param)


def test_recovers_a_nonlinear_map(fitted):
    linear = ot.da.LinearTransport().fit(Xs=SOURCE, Xt=TARGET).transform(NEW)
    assert compute_l2_uvp(fitted.transform(NEW), TRUE_MAP(NEW)) < min(
        1, compute_l2_uvp(linear, TRUE_MAP(NEW)) / 8
    )


def test_no_column_of_a_smooth_map_is_matched(fitted):
    assert len(fitted.matched_columns_) == 0


def test_costs_match_the_discrete_problem(fitted):
    exact = ot.emd2([], [], ot.dist(SOURCE, TARGET), numItermax=10**7)
    assert fitted.cost_ == pytest.approx(exact, rel=0.03)
    assert fitted.dual_cost_ == pytest.approx(exact, rel=0.1)
    assert fitted.cost_ == pytest.approx(((fitted.transform(SOURCE) - SOURCE) ** 2).sum(1).mean())
    if fitted.solver == "minimax":
        assert 0 < fitted.minimization_gap_ < 0.01 * exact


def test_potential_is_convex_and_has_the_map_as_gradient(fitted):
    a, b = 3 * NEW[:1000], 3 * NEW[1000:]
    assert (2 * fitted.potential((a + b) / 2) < fitted.potential(a) + fitted.potential(b)).all()
    slopes = [(fitted.potential(a + h) - fitted.potential(a - h)) / 2e-6 for h in 1e-6 * np.eye(2)]
    assert_allclose(np.transpose(slopes), fitted.transform(a), atol=1e-6)


def test_jacobian_matches_autograd(fitted):
    module, rows = fitted.to_torch(), torch.tensor(NEW[:20])
    assert_allclose(module(rows), fitted.transform(NEW[:20]))
    jacobian = fitted.jacobian(NEW[:20])
    expected = torch.autograd.functional.jacobian(lambda x: module(x).sum(0), rows)
    assert_allclose(jacobian, expected.transpose(0, 1), atol=1e-9)
    assert (np.linalg.eigvalsh(jacobian) > 0).all()
    assert_allclose(fitted.log_det_jacobian(NEW[:20]), np.linalg.slogdet(jacobian)[1], atol=1e-9)


@pytest.mark.parametrize("scale", [1, 100])
def test_inverse_is_exact_far_from_the_data_too(fitted, scale):
    X = scale * NEW
    assert_allclose(fitted.inverse_transform(fitted.transform(X)), X, atol=1e-6 * scale)


def test_inverse_warns_without_convergence(fitted, monkeypatch):
    monkeypatch.setattr(conjugate, "_take_newton_step", lambda potential, v, old: old)
    monkeypatch.setattr(conjugate, "_take_bfgs_step", lambda potential, v, old, limit: old)
    with pytest.warns(ConvergenceWarning, match="inverse"):
        fitted.inverse_transform(NEW)


def test_interpolation(fitted):
    assert_allclose(fitted.interpolate(NEW, 0.25), 0.75 * NEW + 0.25 * fitted.transform(NEW))


def test_score_is_minus_the_semi_dual(fitted):
    Z = TRUE_MAP(draw_normal(300, 2, seed=5))
    back = fitted.inverse_transform(Z)
    semi_dual = fitted.potential(NEW).mean() + ((back * Z).sum(1) - fitted.potential(back)).mean()
    assert fitted.score(NEW, X_target=Z) == pytest.approx(-semi_dual)


def test_recovers_heavy_tails_in_many_dimensions():
    def stretch_radially(X):
        return X * (1 + (X**2).mean(1, keepdims=True))

    X, other, new = draw_normal(3, 4000, 16)
    linear = ot.da.LinearTransport().fit(Xs=X, Xt=stretch_radially(other)).transform(new)
    assert (
        compute_l2_uvp(
            fit_transport(X, stretch_radially(other)).transform(new), stretch_radially(new)
        )
        < compute_l2_uvp(linear, stretch_radially(new)) / 2
    )


def test_gaussian_map_and_cost():
    mixing = np.array([[2.0, 0.5, 0], [0, 1, -1], [0.3, 0, 0.5]])
    source_cov, target_cov = np.diag([1.0, 4, 0.25]), mixing.T @ mixing
    X, Z = draw_normal(5000, 3) * [1, 2, 0.5], draw_normal(4000, 3, seed=1) @ mixing + 2
    A, b = ot.gaussian.bures_wasserstein_mapping(np.zeros(3), np.full(3, 2), source_cov, target_cov)
    cost = ot.gaussian.bures_wasserstein_distance(
        np.zeros(3), np.full(3, 2), source_cov, target_cov
    )
    transport = fit_transport(X, Z)
    assert compute_l2_uvp(transport.transform(X), X @ A + b) < 0.3
    assert transport.cost_ == pytest.approx(cost**2, rel=0.03)
    assert transport.dual_cost_ == pytest.approx(cost**2, rel=0.03)


def test_quantile_map_in_one_dimension():
    rng = np.random.default_rng(0)
    X, Z = rng.normal(size=(2000, 1)), rng.exponential(size=(3000, 1))
    grid = np.linspace(-1.8, 1.8, 50)[:, None]
    moved = fit_transport(X, Z).transform(grid)
    assert_allclose(moved[:, 0], np.quantile(Z, (grid >= X.T).mean(1)), atol=0.1)
    assert compute_l2_uvp(moved, stats.expon.ppf(stats.norm.cdf(grid))) < 1


def test_checkerboard_modes_receive_equal_mass():
    X, Z = make_checkerboard(2000, random_state=0)
    centers = np.array([[1, 0], [0, 1], [-1, 0], [0, -1]])
    nearest = ot.dist(fit_transport(X, Z).transform(X), centers).argmin(1)
    assert_allclose(np.bincount(nearest) / 2000, 0.25, atol=0.02)


def test_normal_target_gives_a_density_and_draws():
    X = apply_monotone_map(draw_normal(1500, 2)) * [1, 3] + 5
    transport = fit_transport(X)
    assert transport.target_ == "normal"
    assert stats.kstest(transport.transform(X).ravel(), "norm").statistic < 0.03
    axes = np.linspace(-1, 11, 200), np.linspace(-13, 23, 200)
    grid = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
    area = np.diff(axes[0])[0] * np.diff(axes[1])[0]
    assert np.exp(transport.score_samples(grid)).sum() * area == pytest.approx(1, abs=2e-3)
    draws = transport.sample(3000, random_state=0)
    assert_array_equal(draws, transport.sample(3000, random_state=0))
    assert max(stats.ks_2samp(draws, X).statistic) < 0.04


def test_density_needs_the_normal_target(fitted):
    for method in ("score_samples", "sample"):
        assert not hasattr(fitted, method)
        assert not hasattr(ICNNTransport(target="barycenter"), method)
        assert hasattr(ICNNTransport(), method)


@pytest.mark.parametrize("solver", ["semidual", "minimax"])
def test_warm_start_resumes_from_previous_network(solver):
    X, Z = SOURCE[:400], TARGET[:400]
    transport = fit_transport(X, Z, solver=solver, warm_start=True, n_inner=2, max_iter=120)
    before = transport.transform(NEW)
    transport.set_params(learning_rate=1e-9).fit(X, Z)
    assert compute_l2_uvp(transport.transform(NEW), before) < 1e-4
    with pytest.raises(ValueError, match="warm_start"):
        transport.set_params(hidden_layer_sizes=(5,)).fit(X, Z)


def test_warm_start_follows_rotated_data_and_more_rows():
    """The target is nearly round, so a small turn can swap the latent transform's axes."""
    X, Z, new = draw_normal(1100, 2), apply_monotone_map(draw_normal(1100, 2, seed=1)), NEW[:500]
    turn = np.array([[1, 0.05], [-0.05, 1]]) / np.hypot(1, 0.05)
    conditions = np.resize([0.0, 1.0], (1100, 1))
    transport = fit_transport(
        np.c_[X, conditions][:900], np.c_[Z, conditions][:900], conditions=[2], warm_start=True
    )
    before = transport.transform(np.c_[new, conditions[:500]])[:, :2]
    assert compute_l2_uvp(before, apply_monotone_map(new)) < 3
    transport.set_params(learning_rate=1e-9, max_iter=8).fit(
        np.c_[X @ turn, conditions], np.c_[Z @ turn, conditions]
    )
    assert compute_l2_uvp(transport.transform(np.c_[new, conditions[:500]])[:, :2], before) < 1


def test_affine_fallback_warns_if_samples_differ():
    X, Z = (
        draw_normal(3000, 2),
        np.sign(draw_normal(3000, 1, seed=1)) * 3 + 0.3 * draw_normal(3000, 2, seed=2),
    )
    with pytest.warns(ConvergenceWarning, match="still clearly differ"):
        fit_transport(
            X,
            Z,
            hidden_layer_sizes=(1,),
            learning_rate=1e-9,
            match_marginals=False,
            validation_fraction=0.5,
            batch_size=8,
        )


def test_too_few_steps_warn():
    with pytest.warns(ConvergenceWarning, match="max_iter=3"):
        assert ICNNTransport(max_iter=3).fit(SOURCE, TARGET).n_iter_ <= 3


def test_jump_is_softened_to_a_lower_error(monkeypatch):
    def apply_jump(X):
        return X + np.sign(X.sum(1, keepdims=True))

    def compute_error(seed):
        X, other, new = draw_normal(3, 2000, 2, seed=seed)
        return compute_l2_uvp(fit_transport(X, apply_jump(other)).transform(new), apply_jump(new))

    softened = compute_error(0) + compute_error(1)
    monkeypatch.setattr("skot.transport.brenier.training.soften_jumps", lambda g, problem: g)
    assert softened < 0.95 * (compute_error(0) + compute_error(1))
