"""The regressor's scikit-learn interface."""

import warnings
from typing import TYPE_CHECKING, Self

import numpy as np
from scipy import sparse
from scipy.special import ndtri
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin, clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import Tags, check_consistent_length, check_random_state, column_or_1d, get_tags
from sklearn.utils.validation import check_is_fitted, validate_data

from skot._arrays import Array, UserData
from skot._base import Estimator
from skot._table.containers import as_table
from skot._validation import (
    Seed,
    check_column_order,
    check_count,
    check_probability,
    check_weights,
    draw_seed,
    get_column_labels,
)
from skot.regression.region import PredictionRegion, read_outputs
from skot.transport.estimator import ICNNTransport

if TYPE_CHECKING:
    from skot.regression.distribution import LocationScale


class TransportRegressor(MultiOutputMixin, RegressorMixin, Estimator):
    """The whole distribution of one output or several, with joint prediction regions.

    Models y as a mean, plus a scale times a residual. The mean and the scale are fitted out of
    fold, and the residual's density is that of a conditional :class:`ICNNTransport` onto the
    normal. A skewed or non-negative output keeps its support, and a count stays a count.

    Parameters
    ----------
    estimator : regressor, default=None
        The model of the mean, which gets X as it is. None blends ridge regression, extra trees,
        boosted trees and a small network.
    transport : ICNNTransport, default=None
        Its settings are used for the residual's density, except `conditions` and `target`. Its
        `metric="auto"` stands for "rank".
    cv : int, splitter, iterable or "auto", default="auto"
        The folds that give out-of-fold residuals. "auto" is ten shuffled folds for 100 to 3,000
        rows, and five otherwise.
    n_jobs : int, default=None
        How many folds are fitted at once.
    random_state : int, RandomState or None, default=None
        Seeds the folds, the default learners and the density.
    verbose : bool, default=False
        Show a progress bar for each stage.

    Attributes
    ----------
    estimator_ : regressor or None
        The clone of `estimator` that was fitted on all rows.
    transport_ : ICNNTransport
        The density of the scaled residuals.
    n_outputs_ : int
        The number of outputs.
    n_features_in_ : int
        The number of features seen in `fit`.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, when X had names that are all strings.

    References
    ----------
    Carlier, Chernozhukov and Galichon, "Vector quantile regression: an optimal transport
    approach", Annals of Statistics, 2016.

    Examples
    --------
    >>> import numpy as np
    >>> from sklearn.linear_model import Ridge
    >>> from skot import TransportRegressor
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(900, 3))
    >>> Y = X[:, :2] + rng.normal(size=(900, 2))
    >>> model = TransportRegressor(Ridge(), random_state=0).fit(X[:400], Y[:400])
    >>> region = model.predict_region(X[400:], coverage=0.9)
    >>> print(region.contains(Y[400:]).mean().round(1))
    0.9
    """

    __module__ = "skot"
    __metadata_request__fit = {"groups": True}

    def __init__(
        self,
        estimator: BaseEstimator | None = None,
        *,
        transport: ICNNTransport | None = None,
        cv: UserData = "auto",
        n_jobs: int | None = None,
        random_state: Seed = None,
        verbose: bool = False,
    ) -> None:
        self.estimator = estimator
        self.transport = transport
        self.cv = cv
        self.n_jobs = n_jobs
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self, X: UserData, y: UserData, groups: UserData = None, sample_weight: UserData = None
    ) -> Self:
        """Learn the distribution of y given X.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Whatever `estimator` accepts. The default takes numbers, times and labels, with NaN
            where missing, and later treats an unseen label as missing.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The outputs, without NaN.
        groups : array-like of shape (n_samples,), default=None
            Rows of one group stay in one fold, so that the distribution is that of a new group.
            With metadata routing they also reach an `estimator` that requests them.
        sample_weight : array-like of shape (n_samples,), default=None
            The rows' weights, which `estimator` must then accept.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        from skot.regression.cross_fit import CrossFitOptions, TrainingSet
        from skot.regression.model import fit_regression_model

        with self._fit_atomically():
            X = self._read_table(X)
            validate_data(self, X, y, skip_check_array=True)
            if X.shape[0] < 2:
                raise ValueError(
                    f"TransportRegressor needs at least 2 rows; got n_samples={X.shape[0]}."
                )
            Y = read_outputs(y)
            check_consistent_length(X, Y, groups)
            options = CrossFitOptions(draw_seed(self.random_state), self.n_jobs, bool(self.verbose))
            density = ICNNTransport() if self.transport is None else clone(self.transport)
            seed = options.seed if density.random_state is None else density.random_state
            density.set_params(random_state=seed, verbose=density.verbose or options.verbose)
            groups = None if groups is None else column_or_1d(np.asarray(groups))
            weight = None if sample_weight is None else check_weights(sample_weight, Y)
            last_step = (
                self.estimator[-1] if isinstance(self.estimator, Pipeline) else self.estimator
            )
            if isinstance(last_step, FrozenEstimator):
                warnings.warn(
                    "estimator is a FrozenEstimator, so it cannot be fitted out of fold. Its "
                    "residuals, and the intervals, are valid only if it has not seen these rows.",
                    stacklevel=2,
                )
            self._model_, self._scores_ = fit_regression_model(
                TrainingSet(X, Y, weight, groups), self.estimator, density, self.cv, options
            )
            self._output_names_, self._is_flat_ = get_column_labels(y), np.asarray(y).ndim == 1
            self.estimator_, self.transport_ = self._model_.estimator, density
            self.n_outputs_ = Y.shape[1]
        return self

    def calibrate(self, X: UserData, y: UserData) -> Self:
        """Set the thresholds of regions and intervals by split conformal prediction.

        If these rows and a new one are exchangeable, and `fit` saw none of them, the new row is
        covered with at least the requested probability.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows that `fit` did not see. A coverage c needs at least c / (1 − c) of them.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Their outputs.

        Returns
        -------
        self : object
            The calibrated estimator.
        """
        from skot.regression.model import compute_conformal_scores

        rows = self._predict_rows(X)
        Y = read_outputs(y, self._output_names_, rows.location.shape)
        self._scores_ = compute_conformal_scores([(self._model_.distribution, rows, Y)])
        return self

    def predict(self, X: UserData) -> Array:
        """Predict the conditional mean.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        mean : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            With as many dimensions as y had.
        """
        X = self._validate_input(X)
        return self._format_output(self._model_.predict_mean(X))

    def predict_log_density(self, X: UserData, y: UserData) -> Array:
        """Evaluate the joint log-density of the outputs, in their units.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Their outputs.

        Returns
        -------
        log_density : ndarray of shape (n_samples,)
            A count, or an atom at a bound, contributes its probability.
        """
        rows = self._predict_rows(X)
        return self._model_.distribution.compute_log_density(
            rows, read_outputs(y, self._output_names_, rows.location.shape)
        )

    def predict_cdf(self, X: UserData, y: UserData) -> Array:
        """Evaluate each output's own distribution function.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            A value of each output, for each row.

        Returns
        -------
        probability : ndarray of shape (n_samples,) or (n_samples, n_outputs)
            That the output is at most that value. It inverts `predict_quantiles`.
        """
        rows = self._predict_rows(X)
        Y = read_outputs(y, self._output_names_, rows.location.shape)
        return self._format_output(self._model_.distribution.compute_cdf(rows, Y))

    def sample_y(self, X: UserData, n_samples: int = 1, random_state: Seed = None) -> Array:
        """Draw outputs for each row.

        Parameters
        ----------
        X : array-like of shape (n_rows, n_features)
            The rows.
        n_samples : int, default=1
            Draws for each row.
        random_state : int, RandomState or None, default=None
            Seeds the draws.

        Returns
        -------
        draws : ndarray of shape (n_rows, n_samples) or (n_rows, n_outputs, n_samples)
            The draws.
        """
        rows, distribution = self._predict_rows(X), self._model_.distribution
        shape = len(rows.location), check_count(n_samples, "n_samples"), self.n_outputs_
        latent = distribution.draw_latent(
            rows, check_random_state(random_state).standard_normal(shape)
        )
        return self._format_output(distribution.outputs.observe(latent).swapaxes(1, 2))

    def predict_quantiles(self, X: UserData, quantiles: UserData) -> Array:
        """Predict each output's own quantiles, which never cross.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.
        quantiles : array-like of shape (n_quantiles,)
            Levels strictly between 0 and 1.

        Returns
        -------
        values : ndarray of shape (n_samples, n_quantiles) or (n_samples, n_outputs, n_quantiles)
            The quantiles. `calibrate` does not change them.
        """
        rows = self._predict_rows(X)
        levels = [
            check_probability(level, "quantiles") for level in np.atleast_1d(quantiles).tolist()
        ]
        return self._format_output(
            self._model_.distribution.compute_quantiles(rows, ndtri([levels]))
        )

    def predict_interval(self, X: UserData, coverage: float = 0.9) -> Array:
        """Predict an interval for each output on its own.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.
        coverage : float, default=0.9
            The probability with which each interval holds its output.

        Returns
        -------
        bounds : ndarray of shape (n_samples, 2) or (n_samples, n_outputs, 2)
            The lower and the upper end, both included.
        """
        rows = self._predict_rows(X)
        scores = self._scores_.interval[self._scores_.find_rank(coverage), :, None] * [-1, 1]
        return self._format_output(self._model_.distribution.compute_quantiles(rows, scores))

    def predict_region(self, X: UserData, coverage: float = 0.9) -> PredictionRegion:
        """Predict, for each row, a region that holds all its outputs at once.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.
        coverage : float, default=0.9
            The probability with which a region holds its row's outputs.

        Returns
        -------
        region : PredictionRegion
            The rows' regions of highest density.
        """
        rows = self._predict_rows(X)
        threshold = -self._scores_.region[self._scores_.find_rank(coverage)]
        return PredictionRegion(
            self._model_.distribution, rows, threshold, coverage, self._output_names_
        )

    def _validate_input(self, X: UserData) -> UserData:
        check_is_fitted(self)
        X = self._read_table(X)
        validate_data(self, X, reset=False, skip_check_array=True)
        check_column_order(self._model_.encoder.layout.names, X)
        return X

    def _read_table(self, X: UserData) -> UserData:
        return as_table(X, "X", accept_sparse=self.estimator is not None and sparse.issparse(X))

    def _predict_rows(self, X: UserData) -> "LocationScale":
        X = self._validate_input(X)
        return self._model_.predict_rows(X)

    def _format_output(self, values: Array) -> Array:
        return values[:, 0] if self._is_flat_ else values

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        inner = None if self.estimator is None else get_tags(self.estimator).input_tags
        tags.input_tags.allow_nan = inner is None or inner.allow_nan
        tags.input_tags.sparse = inner is not None and inner.sparse
        return tags
