import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline

from skot import ICNNTransport, PerturbedMartingaleDRO, PerturbedMartingaleDROCV
from skot.plot import ComparisonDisplay, LimitSearchDisplay, RiskCurveDisplay, TransportDisplay
from tests.robust.problems import make_regression_data

X, y = make_regression_data(40, 2)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_map_of_a_shift():
    source = pd.DataFrame(X, columns=["a", "b"])
    target = (source + [3, 4])[["b", "a"]]
    transport = ICNNTransport(random_state=0).fit(source, target)
    ax = TransportDisplay.from_estimator(transport, source, target, n_grid_lines=3).ax_
    *samples, arrows = ax.collections
    assert_allclose([points.get_offsets() for points in samples], [X + [3, 4], X, X + [3, 4]])
    assert_allclose([arrows.U, arrows.V], [[3] * 40, [4] * 40])
    assert (len(ax.lines), ax.get_xlabel(), ax.get_ylabel()) == (6, "a", "b")
    with pytest.raises(ValueError, match="two features"):
        TransportDisplay.from_estimator(transport, np.ones((4, 3)))


def test_heat_map_of_either_search():
    rhos, epsilons = [1, 0.01, 0.1], [np.inf, 0]
    grid = {"dro__rho": rhos, "dro__epsilon": epsilons}
    search = GridSearchCV(Pipeline([("dro", PerturbedMartingaleDRO())]), grid).fit(X, y)
    expected = search.cv_results_["mean_test_score"].reshape(2, 3)[::-1, [1, 2, 0]]
    for fitted in (search, PerturbedMartingaleDROCV(rhos, epsilons).fit(X, y)):
        ax = LimitSearchDisplay.from_search(fitted).ax_
        assert_allclose(ax.images[0].get_array(), expected, rtol=1e-6)
        assert [label.get_text() for label in ax.get_yticklabels()] == ["0", "inf"]
    with pytest.raises(ValueError, match="rho and epsilon"):
        LimitSearchDisplay.from_search(GridSearchCV(Ridge(), {"alpha": [1]}).fit(X, y))


def test_risk_curve_has_the_wasserstein_closed_form():
    model, sizes = Ridge().fit(X, y), np.array([0, 0.5, 1])
    (line,) = RiskCurveDisplay.from_estimators({"Ridge": model}, X, y, sizes=sizes).ax_.lines
    error = np.sqrt(np.mean((y - model.predict(X)) ** 2))
    assert_allclose(line.get_ydata(), (error + sizes * np.linalg.norm(model.coef_)) ** 2)


def test_comparison_display_shows_the_columns_furthest_from_the_target():
    X = np.random.default_rng(0).normal(size=(200, 5))
    display = ComparisonDisplay.from_samples(X + 9, X + [0, 1, 0, 2, 0], X, max_columns=2)
    assert [ax.get_xlabel() for ax in display.axes_] == ["feature 1", "feature 3"]
    assert display.axes_[0].get_title().startswith("KS distance 1.00 → 0.4")
    assert np.median(display.axes_[1].lines[2].get_xdata()) == pytest.approx(2, abs=0.2)
