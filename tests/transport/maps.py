import numpy as np

from skot import ICNNTransport


def fit_transport(X, Z=None, **options):
    weights = {
        name: options.pop(name) for name in ("sample_weight", "target_weight") if name in options
    }
    return ICNNTransport(random_state=0, **options).fit(X, X_target=Z, **weights)


def fit_quickly(X, Z=None, **options):
    """For tests of containers, dtypes, routing and errors, which need no accurate network."""
    return fit_transport(X, Z, **{"max_iter": 8} | options)


def compute_l2_uvp(actual, expected):
    """The squared error, as a percentage of the variance."""
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    return 100 * ((actual - expected) ** 2).sum(1).mean() / expected.var(0).sum()


def draw_normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def apply_monotone_map(X):
    """A coordinate-wise increasing map, which is therefore optimal."""
    return X / 2 + np.tanh(2 * X)
