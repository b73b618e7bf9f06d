"""TransportRegressor, beside NGBoost, MAPIE, conformalized quantile boosting and mixtures.

python -m benchmarks.regressor {likelihood,regions} DIRECTORY [SPLIT_COUNT] [PATTERN]
python -m benchmarks.regressor {counts,groups,speed}
"""

import pickle
import re
import sys
import warnings
from functools import partial

import numpy as np
from scipy.special import gamma
from scipy.stats import gmean, poisson
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import PoissonRegressor, Ridge, TweedieRegressor
from sklearn.mixture import GaussianMixture
from sklearn.multioutput import MultiOutputRegressor
from sklearn.tree import DecisionTreeRegressor

from benchmarks.measure import measure_min_seconds, print_header, print_row, profile_call, time_call
from benchmarks.problems import load_table
from skot import ICNNTransport, TransportRegressor


class RecordingTransport(ICNNTransport):
    """Keeps the residuals that it is fitted on and last scored, for the Gaussian mixture."""

    def _fit(self, X, *arguments):
        super()._fit(X, *arguments).residuals = X[:, : X.shape[1] // 2]
        return self

    def score_samples(self, X):
        self.last_call = X[:, : X.shape[1] // 2], super().score_samples(X)
        return self.last_call[1]


def compute_map_gain(model):
    """Return the mean log-density that the map gains over a mixture on the last scored rows."""
    known, (new, log_density) = model.transport_.residuals, model.transport_.last_call
    mixtures = (GaussianMixture(k, n_init=2, random_state=0).fit(known) for k in (1, 2, 3, 5, 8))
    return log_density.mean() - min(mixtures, key=lambda item: item.bic(known)).score(new)


def fit_ngboost(X, y):
    from ngboost import NGBRegressor

    tree = DecisionTreeRegressor(max_depth=4, min_samples_leaf=5)
    options = {"validation_fraction": 0.15, "early_stopping_rounds": 30, "verbose": False}
    return NGBRegressor(
        Base=tree, n_estimators=2000, learning_rate=0.03, random_state=0, **options
    ).fit(X, y)


def run_likelihood(directory, split_count=20, pattern=""):
    print_header(
        "table",
        "splits",
        "skot",
        "the map's gain over a mixture",
        "90% coverage",
        "s",
        "skot, split 0",
        "NGBoost, split 0",
        "time / NGBoost's",
    )
    for name in filter(
        partial(re.search, pattern), ("concrete", "energy", "kin8nm", "power-plant")
    ):
        data, results = load_table(directory, name), []
        X, y = data["X"].astype(float), data["y"].astype(float).ravel()
        for seed, test in enumerate(data["test_index"][: int(split_count)]):
            train = np.delete(np.arange(len(y)), test)
            model = TransportRegressor(transport=RecordingTransport(), random_state=seed)
            _, elapsed = time_call(partial(model.fit, X[train], y[train]))
            loss = -model.predict_log_density(X[test], y[test]).mean()
            gain, (lower, upper) = compute_map_gain(model), model.predict_interval(X[test]).T
            results.append([loss, gain, np.mean((lower <= y[test]) & (y[test] <= upper)), elapsed])
            if seed == 0:
                peer, peer_seconds = time_call(partial(fit_ngboost, X[train], y[train]))
                peer_loss = -peer.pred_dist(X[test], peer.best_val_loss_itr).logpdf(y[test]).mean()
        print_row(
            name,
            len(results),
            *np.mean(results, 0),
            results[0][0],
            peer_loss,
            results[0][3] / peer_seconds,
        )


def compute_peer_volumes(X, Y, train, calibration):
    """Return the volumes of a conformal ellipsoid and of MAPIE's box, around boosted trees."""
    from mapie.regression import SplitConformalRegressor

    trees = MultiOutputRegressor(
        HistGradientBoostingRegressor(early_stopping=True, max_iter=300, random_state=0)
    ).fit(X[train], Y[train])
    residuals, count = Y[calibration] - trees.predict(X[calibration]), Y.shape[1]
    covariance = np.cov(residuals.T)
    radius = np.quantile((residuals @ np.linalg.inv(covariance) * residuals).sum(1), 0.9) ** 0.5
    ellipsoid = (
        (np.pi**0.5 * radius) ** count / gamma(count / 2 + 1) * np.linalg.det(covariance) ** 0.5
    )
    intervals = (
        SplitConformalRegressor(model, confidence_level=1 - 0.1 / count)
        .conformalize(X[calibration], column[calibration])
        .predict_interval(X[:1])[1]
        for model, column in zip(trees.estimators_, Y.T)
    )
    return ellipsoid, np.prod([np.ptp(interval) for interval in intervals])


def run_regions(directory, split_count=3, pattern=""):
    print_header(
        "table",
        "splits",
        "volume / ellipsoid's",
        "volume / MAPIE's box",
        "coverage, uncalibrated",
        "calibrated",
        "low third",
        "middle",
        "high third",
        "the map's gain",
        "s",
    )
    for name in filter(partial(re.search, pattern), ("births", "jura", "households", "air")):
        data, results = load_table(directory, name), []
        for seed in range(int(split_count)):
            rng, X, Y = (
                np.random.default_rng(seed),
                data["X"].astype(float),
                data["Y"].astype(float),
            )
            # Tied outputs are spread over their rounding, so that all methods measure one volume.
            Y = Y + rng.uniform(-0.5, 0.5, Y.shape) * [
                np.median(np.diff(np.unique(column))) for column in Y.T
            ]
            train, calibration, test = np.split(
                rng.permutation(len(Y)), [int(0.6 * len(Y)), int(0.8 * len(Y))]
            )
            model = TransportRegressor(transport=RecordingTransport(), random_state=seed)
            _, elapsed = time_call(partial(model.fit, X[train], Y[train]))
            before = model.predict_region(X[test]).contains(Y[test]).mean()
            region = model.calibrate(X[calibration], Y[calibration]).predict_region(X[test])
            is_inside, gain = region.contains(Y[test]), compute_map_gain(model)
            spread = np.diff(model.predict_interval(X[test])).prod((1, 2))
            thirds = [part.mean() for part in np.array_split(is_inside[np.argsort(spread)], 3)]
            ratios = gmean(region[:300].volume()) / np.array(
                compute_peer_volumes(X, Y, train, calibration)
            )
            results.append([*ratios, before, is_inside.mean(), *thirds, gain, elapsed])
        print_row(name, len(results), *np.mean(results, 0))


def fit_quantile_boosters(X, y, levels):
    return [
        HistGradientBoostingRegressor(loss="quantile", quantile=level, random_state=0).fit(X, y)
        for level in levels
    ]


def predict_conformal_interval(X, y, new):
    """Conformalized quantile regression (Romano, Patterson and Candès, 2019), at 90%."""
    cut = 3 * len(y) // 4
    models = fit_quantile_boosters(X[:cut], y[:cut], [0.05, 0.95])
    lower, upper = (model.predict(X[cut:]) for model in models)
    margin = np.quantile(np.maximum(lower - y[cut:], y[cut:] - upper), 0.9, method="higher")
    return np.transpose([model.predict(new) for model in models]) + [-margin, margin]


def score_interval(bounds, y):
    """Return the interval score and the coverage."""
    miss = np.abs(y - np.clip(y, *bounds.T))
    return np.mean(np.ptp(bounds, axis=1) + 20 * miss), np.mean(miss == 0)


def run_counts():
    """Generated claims: their number, and their total amount. 4,000 rows fit, and 20,000 test."""
    names = "NLL less Poisson's", "draws' mean / predict's", "interval score", "coverage"
    print_header("output", *names, "boosting: score", "coverage", "s", "MB")
    for name, rate in ("counts", 0.05), ("counts", 2), ("amounts", 0.05), ("amounts", 0.5):
        results = []
        for seed in range(3):
            rng = np.random.default_rng(seed)
            X = rng.normal(size=(24_000, 4))
            y = rng.poisson(rate * np.exp(0.4 * X[:, 0]))
            estimator = PoissonRegressor(alpha=1e-4)
            if name == "amounts":
                y, estimator = rng.gamma(2 * y, 1000), TweedieRegressor(power=1.5, alpha=1e-3)
            (X, new), (y, truth) = np.split(X, [4000]), np.split(y, [4000])
            model, *costs = profile_call(
                partial(TransportRegressor(estimator, random_state=0).fit, X, y)
            )
            mean, excess = model.predict(new), np.nan
            if name == "counts":
                excess = np.mean(
                    poisson.logpmf(truth, mean) - model.predict_log_density(new, truth)
                )
            ratio = model.sample_y(new, 5, random_state=0).mean() / mean.mean()
            own = score_interval(model.predict_interval(new), truth)
            peer = score_interval(predict_conformal_interval(X, y, new), truth)
            results.append([excess, ratio, *own, *peer, *costs])
        print_row(f"{name}, rate {rate}", *np.mean(results, 0))


def run_groups(seed_count=4):
    """The coverage of 90% regions on new groups, after a fit to groups of near duplicates."""
    print_header("groups × rows", "outputs", "coverage")
    for group_count, size, output_count in (80, 5, 1), (80, 5, 3), (200, 10, 2):
        coverages = []
        for seed in range(int(seed_count)):
            rng = np.random.default_rng(seed)
            groups = np.r_[np.arange(group_count).repeat(size), group_count + np.arange(2000)]
            centers = rng.normal(size=(groups.max() + 1, 6 + output_count))[groups]
            X, noise = np.split(centers + 0.15 * rng.normal(size=centers.shape), [6], axis=1)
            Y, cut = X[:, :output_count] + noise, group_count * size
            model = TransportRegressor(Ridge(), random_state=seed).fit(
                X[:cut], Y[:cut], groups[:cut]
            )
            coverages.append(model.predict_region(X[cut:]).contains(Y[cut:]).mean())
        print_row(f"{group_count} × {size}", output_count, np.mean(coverages))


def run_speed(*row_counts):
    print_header("rows", "fit, s", "MB", "fit / ten boosters'", "saved MB", "one interval, ms")
    for row_count in map(int, row_counts or (5000, 60_000)):
        X, y = make_friedman1(row_count, noise=1, random_state=0)
        model, elapsed, memory = profile_call(partial(TransportRegressor(random_state=0).fit, X, y))
        peer = time_call(partial(fit_quantile_boosters, X, y, np.linspace(0.05, 0.95, 10)))[1]
        latency = measure_min_seconds(partial(model.predict_interval, X[:1]))
        print_row(
            row_count,
            elapsed,
            memory,
            elapsed / peer,
            len(pickle.dumps(model)) / 1e6,
            1e3 * latency,
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    ICNNTransport().fit(np.eye(3), X_target=np.eye(3))  # loads torch
    globals()[f"run_{sys.argv[1]}"](*sys.argv[2:])
