import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

from skot import ICNNTransport, PerturbedMartingaleDRO, PerturbedMartingaleDROClassifier
from skot._training import Schedule
from tests.robust.problems import make_regression_data

X, y = make_regression_data()
LABELS = (y > y.mean()).astype(int)


@pytest.fixture(
    params=[
        ICNNTransport(),
        PerturbedMartingaleDRO(solver="torch"),
        PerturbedMartingaleDROClassifier(hidden_layer_sizes=(4,)),
    ],
    ids=repr,
)
def estimator(request):
    return clone(request.param).set_params(random_state=0)


def compute_output(estimator):
    return estimator.transform(X) if hasattr(estimator, "transform") else estimator.predict(X)


@pytest.mark.slow
def test_verbose_controls_progress_bar(estimator, capsys):
    estimator.fit(X, LABELS)
    assert capsys.readouterr() == ("", "")
    estimator.set_params(verbose=True).fit(X, LABELS)
    bar = capsys.readouterr().err
    assert "loss=" in bar
    assert "<00:" in bar


@pytest.mark.slow
def test_keyboard_interrupt_restores_previous_state(estimator, monkeypatch):
    fresh, expected = clone(estimator), compute_output(estimator.fit(X, LABELS))

    def interrupt_at_step(schedule, step):
        if step == 12:
            raise KeyboardInterrupt
        return 0.01

    monkeypatch.setattr(Schedule, "compute_learning_rate", interrupt_at_step)
    for model in (estimator, fresh):
        with pytest.raises(KeyboardInterrupt):
            model.fit(X[:, :2], 1 - LABELS)
    assert_array_equal(compute_output(estimator), expected)
    with pytest.raises(NotFittedError):
        compute_output(fresh)
