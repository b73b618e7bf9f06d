import copy
import inspect
import io
import pickle

import cloudpickle
import joblib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV

import skot
from skot import _saved
from tests.robust.problems import make_regression_data
from tests.saved.write import SAVED_DIRECTORY, iter_fitted_models, make_training_data
from tests.subprocesses import run_python

SAVED = sorted(SAVED_DIRECTORY.glob("format_*/*.pkl"))


def round_trip_joblib(model):
    joblib.dump(model, file := io.BytesIO())
    return joblib.load(io.BytesIO(file.getvalue()))


def find_pickled_classes(model):
    """The modules and names that loading the model looks up."""
    actual = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            actual.add((module, name))
            return super().find_class(module, name)

    Recorder(io.BytesIO(pickle.dumps(model))).load()
    return actual


# A saved estimator of scikit-learn's warns under any other version of it.
@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
@pytest.mark.parametrize("path", SAVED, ids=lambda path: f"{path.parent.name}/{path.stem}")
@pytest.mark.slow
def test_saved_model_gives_its_outputs(path):
    model, rows, outputs = pickle.loads(path.read_bytes())
    assert repr(model).startswith(type(model).__name__)  # reads every parameter
    for method, expected in outputs.items():
        actual = getattr(model, method)(rows)
        if np.asarray(expected).dtype == object:  # the last column holds a category
            assert_array_equal(actual[:, -1], expected[:, -1])
            actual, expected = actual[:, :-1].astype(float), expected[:, :-1].astype(float)
        assert_allclose(actual, expected, rtol=1e-6, atol=1e-8)


@pytest.mark.filterwarnings("ignore:Trying to unpickle estimator")
@pytest.mark.parametrize("path", SAVED, ids=lambda path: f"{path.parent.name}/{path.stem}")
@pytest.mark.slow
def test_every_public_method_of_a_saved_model_runs(path):
    model, X, _ = pickle.loads(path.read_bytes())
    model = getattr(model, "best_estimator_", model)
    y = model.predict(X) if hasattr(model, "predict") else None
    arguments = {"get_feature_names_out": (), "to_torch": (), "interpolate": (X, 0.5)}
    arguments |= dict.fromkeys(["score", "predict_cdf", "predict_log_density", "calibrate"], (X, y))
    arguments |= {"predict_quantiles": (X, 0.5), "predict_region": (X, 0.5)}
    if hasattr(model, "transform"):
        arguments["inverse_transform"] = (model.transform(X),)
        conditions = (
            X[0, model.conditions] if model.conditions and hasattr(model, "sample") else None
        )
        arguments["sample"] = (3, 0, conditions)
    methods = [name for name in dir(model) if not name.startswith(("_", "set_", "fit", "get_"))]
    methods = [name for name in methods if inspect.ismethod(getattr(model, name, None))]
    assert methods
    for name in sorted({*methods, *arguments.keys() & dir(model)}, reverse=True):
        if hasattr(model, name):
            assert getattr(model, name)(*arguments.get(name, (X,))) is not None


def test_missing_cells_of_a_format_3_density_keep_their_frequency():
    model, _, _ = pickle.loads((SAVED_DIRECTORY / "format_3" / "survey.pkl").read_bytes())
    expected = np.mean(make_training_data()[0][:, 0] > 1)
    draws = model.sample(2000, random_state=0)[:, :4].astype(float)
    assert_allclose(np.isnan(draws).mean(0), [expected, 0, 0, 0], atol=0.025)


@pytest.mark.parametrize(
    ("change", "message"),
    [("pop", r"lacks the fields \['intercept'\]"), ("add", r"adds \['extra'\]")],
)
def test_a_missing_or_extra_field_is_refused(change, message):
    state = skot.MartingaleDRORegressor().fit(*make_regression_data()).__getstate__()
    if change == "pop":
        del state["_model_"]["intercept"]
    else:
        state["_model_"]["extra"] = 0
    with pytest.raises(ValueError, match=message):
        skot.MartingaleDRORegressor().__setstate__(state)


@pytest.mark.parametrize("path", [path for path in SAVED if "warm" in path.stem], ids=str)
@pytest.mark.slow
def test_saved_model_can_be_warm_started(path):
    model, rows, outputs = pickle.loads(path.read_bytes())
    X, y, Z = make_training_data()
    method = "transform" if "transform" in outputs else "predict"
    model.set_params(learning_rate=1e-9).fit(X, Z if method == "transform" else y)
    assert_allclose(getattr(model, method)(rows), outputs[method], atol=0.02)


@pytest.mark.filterwarnings("ignore:X has equal rows")
@pytest.mark.slow
def test_new_models_round_trip_and_match_fixture_attributes():
    for name, model, rows, methods in iter_fitted_models():
        path = SAVED_DIRECTORY / f"format_{_saved.FORMAT_VERSION}" / f"{name}.pkl"
        assert vars(pickle.loads(path.read_bytes())[0]).keys() == vars(model).keys()
        foreign = {pair for pair in find_pickled_classes(model) if not pair[0].startswith("numpy")}
        if "regressor" in name:
            foreign.remove(("skot", "ICNNTransport"))
        assert foreign == {("skot", type(model).__name__)}
        expected = getattr(model, methods[0])(rows)
        for restored_model in (
            copy.deepcopy(model),
            round_trip_joblib(model),
            cloudpickle.loads(cloudpickle.dumps(model)),
        ):
            assert_array_equal(getattr(restored_model, methods[0])(rows), expected)


def test_migrated_models_have_current_attributes():
    for path in SAVED_DIRECTORY.glob("format_1/*.pkl"):
        if (newer := SAVED_DIRECTORY / "format_2" / path.name).exists():
            old, new = (pickle.loads(item.read_bytes())[0] for item in (path, newer))
            solver_figures = {"dual_gap_", "lambda_", "loss_curve_"}
            assert vars(old).keys() - solver_figures == vars(new).keys() - solver_figures


def test_saved_search_names_only_public_paths():
    X, y = make_regression_data()
    scorer = skot.make_robust_scorer(rho=0.1, epsilon=0.2)
    search = GridSearchCV(skot.PerturbedMartingaleDRO(), {"rho": [0.1]}, scoring=scorer).fit(X, y)
    assert {module for module, _ in find_pickled_classes(search) if module.startswith("skot")} == {
        "skot"
    }
    assert round_trip_joblib(search).score(X, y) == search.score(X, y)


def test_newer_format_is_refused(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_saved, "FORMAT_VERSION", _saved.FORMAT_VERSION + 1)
        saved = pickle.dumps(skot.MartingaleDRORegressor())
    with pytest.raises(ValueError, match="Upgrade skot"):
        pickle.loads(saved)


@pytest.mark.slow
def test_linear_models_fit_load_and_predict_without_torch_or_cvxpy():
    heavy = run_python(f"""
        import pickle, sys
        import skot
        for name in ("ridge", "cvxpy", "cv", "logistic"):
            with open({str(SAVED_DIRECTORY)!r} + f"/format_1/{{name}}.pkl", "rb") as file:
                model, X, _ = pickle.load(file)
            model.predict(X)
        for model in skot.MartingaleDRORegressor(), skot.PerturbedMartingaleDRO():
            skot.worst_case_risk(model.fit(X, X[:, 0]), X, X[:, 0], rho=1, epsilon=1)
        for y in X[:, 0] > 0, X[:, :2].argmax(1) + (X[:, 0] > 0):
            model = skot.PerturbedMartingaleDROClassifier().fit(X, y)
            skot.worst_case_risk(model, X, y, rho=1, epsilon=1)
        print(sorted(sys.modules.keys() & {{"torch", "cvxpy", "matplotlib"}}))
    """)
    assert heavy == "[]"
