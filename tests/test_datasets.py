import numpy as np
import ot
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from skot import datasets


@pytest.mark.parametrize("name", datasets.__all__)
def test_generators_are_seeded_and_return_n_samples(name):
    make = getattr(datasets, name)
    for first, second in zip(make(7, random_state=0)[:2], make(7, random_state=0)):
        assert len(first) == 7
        assert_array_equal(first, second)
    with pytest.raises(ValueError, match="n_samples"):
        make(0)


def test_checkerboard_alternates():
    for parity, sample in enumerate(datasets.make_checkerboard(200, random_state=0)):
        squares, counts = np.unique(sample.round() + 0.0, axis=0, return_counts=True)
        assert (squares.sum(1) % 2 == parity).all()
        assert counts.tolist() == ([50] * 4 if parity else [40] * 5)


def test_eight_gaussians_lie_on_the_circle():
    points = datasets.make_eight_gaussians(8000, random_state=0)[1] @ [1, 1j]
    centers = 5 * np.exp(1j * np.pi / 4 * np.round(np.angle(points) / (np.pi / 4)))
    assert_allclose([(points - centers).real.std(), (points - centers).imag.std()], 0.5, rtol=0.03)


def test_known_map_is_the_optimal_assignment():
    X, _, true_map = datasets.make_known_map(100, 3, random_state=0)
    assert_array_equal(ot.emd([], [], ot.dist(X, true_map(X))).argmax(1), np.arange(100))


def test_ring_has_its_margin():
    X, y = datasets.make_ring(2000, random_state=0)
    radius = np.linalg.norm(X, axis=1) / np.sqrt(2)
    assert_allclose([radius[y == -1].max(), radius[y == 1].min()], [1 / 1.3, 1.3], rtol=0.005)
