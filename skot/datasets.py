"""Toy problems for transport and for robust classification."""

from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.utils import check_random_state

from skot._arrays import Array
from skot._validation import Seed, check_count

__all__ = ["make_checkerboard", "make_eight_gaussians", "make_known_map", "make_ring"]


def make_checkerboard(n_samples: int = 1000, *, random_state: Seed = None) -> tuple[Array, Array]:
    """Draw from five squares of a 3 × 3 board, and from the four between them.

    Parameters
    ----------
    n_samples : int, default=1000
        Rows in each sample, shared equally among its squares.
    random_state : int, RandomState or None, default=None
        Seeds the draws.

    Returns
    -------
    source : ndarray of shape (n_samples, 2)
        Uniform on the unit squares centred at (0, 0) and (±1, ±1).
    target : ndarray of shape (n_samples, 2)
        Uniform on those centred at (±1, 0) and (0, ±1).
    """
    rng, shape = check_random_state(random_state), (check_count(n_samples, "n_samples"), 2)
    source = _draw_mode_centers([(0, 0), (1, 1), (1, -1), (-1, 1), (-1, -1)], n_samples, rng)
    target = _draw_mode_centers([(1, 0), (0, 1), (-1, 0), (0, -1)], n_samples, rng)
    return source + rng.uniform(-0.5, 0.5, shape), target + rng.uniform(-0.5, 0.5, shape)


def make_eight_gaussians(
    n_samples: int = 1000, *, random_state: Seed = None
) -> tuple[Array, Array]:
    """Draw from the standard normal, and from eight Gaussians on a circle.

    Parameters
    ----------
    n_samples : int, default=1000
        Rows in each sample. The target's are shared equally among its modes.
    random_state : int, RandomState or None, default=None
        Seeds the draws.

    Returns
    -------
    source : ndarray of shape (n_samples, 2)
        Standard normal.
    target : ndarray of shape (n_samples, 2)
        Gaussians of standard deviation 0.5, centred at multiples of 45° on the circle of radius 5.
    """
    rng, shape = check_random_state(random_state), (check_count(n_samples, "n_samples"), 2)
    angles = np.arange(8) * np.pi / 4
    centers = _draw_mode_centers(
        5 * np.column_stack([np.cos(angles), np.sin(angles)]), n_samples, rng
    )
    return rng.standard_normal(shape), centers + 0.5 * rng.standard_normal(shape)


def make_known_map(
    n_samples: int = 1000, n_features: int = 2, *, random_state: Seed = None
) -> tuple[Array, Array, Callable[[Array], Array]]:
    """Draw two unpaired samples whose optimal map is known.

    The map is the gradient of ¼‖x‖² + log Σ exp(c_k·x), for six random vectors c_k. That
    function is convex, so by Brenier's theorem its gradient is optimal.

    Parameters
    ----------
    n_samples : int, default=1000
        Rows in each sample.
    n_features : int, default=2
        Columns.
    random_state : int, RandomState or None, default=None
        Seeds the map and the draws.

    Returns
    -------
    source : ndarray of shape (n_samples, n_features)
        Standard normal.
    target : ndarray of shape (n_samples, n_features)
        The image of other standard normal draws.
    true_map : callable
        The optimal map, from rows to rows.
    """
    rng = check_random_state(random_state)
    shape = check_count(n_samples, "n_samples"), check_count(n_features, "n_features")
    true_map = partial(
        _apply_log_sum_exp_gradient, 3 * rng.standard_normal((6, n_features)) / np.sqrt(n_features)
    )
    return rng.standard_normal(shape), true_map(rng.standard_normal(shape)), true_map


def make_ring(n_samples: int = 1000, *, random_state: Seed = None) -> tuple[Array, Array]:
    """Draw a disc inside a ring, with a margin between the two classes.

    Parameters
    ----------
    n_samples : int, default=1000
        Rows returned.
    random_state : int, RandomState or None, default=None
        Seeds the draws.

    Returns
    -------
    X : ndarray of shape (n_samples, 2)
        Standard normal rows, without those of norm between √2/1.3 and 1.3·√2.
    y : ndarray of shape (n_samples,)
        sign(‖X‖ − √2), as −1 or 1.
    """
    rng, X = check_random_state(random_state), np.empty((0, 2))
    while len(X) < check_count(n_samples, "n_samples"):
        draws = rng.standard_normal((2 * n_samples, 2))
        ratio = np.linalg.norm(draws, axis=1) / np.sqrt(2)
        X = np.vstack([X, draws[(ratio < 1 / 1.3) | (ratio > 1.3)]])
    X = X[:n_samples]
    return X, np.where(np.linalg.norm(X, axis=1) > np.sqrt(2), 1, -1)


def _draw_mode_centers(centers: ArrayLike, n_samples: int, rng: np.random.RandomState) -> Array:
    points = np.asarray(centers, float)
    return points[rng.permutation(n_samples) % len(points)]


def _apply_log_sum_exp_gradient(slopes: Array, X: Array) -> Array:
    return X / 2 + softmax(X @ slopes.T, axis=1) @ slopes
