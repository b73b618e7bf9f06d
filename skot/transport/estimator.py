"""The transport estimator."""

from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from scipy import sparse
from sklearn.base import OneToOneFeatureMixin, TransformerMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted, validate_data

from skot import _validation
from skot._arrays import Array, UserData
from skot._base import Estimator
from skot._table.annotated import AnnotatedMatrix, is_anndata
from skot._table.containers import Table, as_table
from skot._table.output import write_array, write_frame
from skot._validation import Seed
from skot.transport.inputs import (
    FitInput,
    TargetArguments,
    choose_origin,
    make_source_sample,
    read_fit_input,
)
from skot.transport.settings import (
    Metric,
    read_settings,
)

if TYPE_CHECKING:
    import torch
    from torch import nn

    from skot.transport.brenier.parameters import ICNNParameters
    from skot.transport.fit.report import TransportFitResult
    from skot.transport.model import TransportMap


def _has_density(transport: "ICNNTransport") -> bool:
    target = getattr(transport, "target_", transport.target)
    if transport.target == "barycenter" or target not in ("auto", "normal"):
        raise AttributeError(f"Densities need the normal target; the target is {target!r}.")
    return True


def _match_sparse_type(output: UserData, X: UserData) -> UserData:
    """A sparse matrix and a sparse array differ in their operators, so keep the input's class."""
    is_matrix = isinstance(X.X if is_anndata(X) else X, sparse.spmatrix)
    return sparse.csr_matrix(output) if is_matrix and sparse.issparse(output) else output


class ICNNTransport(OneToOneFeatureMixin, TransformerMixin, Estimator):
    """The optimal transport map between two unpaired samples.

    Learns the convex function g whose gradient carries the source onto the target at the
    least mean squared displacement. g is an input convex neural network, and `transform`
    is ∇g, made to match the target's values where a column has ties or a bound. With no
    target, the map goes to the standard normal and gives a density.

    Parameters
    ----------
    hidden_layer_sizes : tuple of int or "auto", default="auto"
        The network's widths. "auto" is two layers of 16 to 128 units, by the data's size, or up
        to 256 on CUDA.
    solver : {"semidual", "minimax"}, default="semidual"
        "semidual" computes g's convex conjugate directly. "minimax" learns it with a second
        network, as Makkuva et al. do; it is slower and less accurate.
    target : {"auto", "normal", "barycenter"}, default="auto"
        "auto" takes `X_target` if given, else a 2-D `y`, else the normal. "normal" ignores
        `y`: use it in a Pipeline whose `y` has several outputs. "barycenter" ignores `y` too,
        and maps all values of the `conditions` onto their common middle.
    metric : {"auto", "euclidean", "standardized", "rank"}, default="auto"
        Where distances are taken: in the user's units, in each column's pooled standard deviations,
        or in each column's normal scores within its own sample. "auto" is "rank" if a
        column has labels, or one value in 5% of its rows, and else "euclidean". The normal and the
        barycenter have no units, so they also take "rank" for columns that are bounded, skewed or
        on different scales. Inputs and outputs are always in the user's units.
    match_marginals : bool or "auto", default="auto"
        Follow ∇g with the monotone map of each column onto the target's. "auto" does so for
        all columns if one has a point mass or is clearly missed, and else only where a column has
        integers or ∇g crosses its bound. False leaves ∇g as it is.
    conditions : list of int or str, default=None
        Columns, by index or name, that parametrize the map and pass through unchanged. They hold
        numbers, times or categories (strings, booleans or a categorical dtype).
    keep_conditions : bool, default=True
        False drops the conditions from the output, so that the next step does not see them.
    n_clusters : int, default=None
        Cut the target into this many groups by k-means, and leave their proportions free, so that
        the source keeps its own composition. The normal target has no groups, and ignores this.
    max_iter : int or "auto", default="auto"
        The maximum number of training steps. Training stops sooner when the validation loss
        stops falling. A barycenter first takes up to as many again, in the rounds that find it.
    batch_size : int or "auto", default="auto"
        Rows of each sample in a step.
    learning_rate : float or "auto", default="auto"
        Adam's peak rate, for parameters that are all of size 1.
    validation_fraction : float or "auto", default="auto"
        The fraction of each sample's rows that decides when to stop. "auto" is a
        tenth: more of a small sample, and at most 4,096 rows. If
        that is over 3% of the rows, the last steps train on them too. With one column and enough
        rows, "auto" is 0.
    n_inner : int, default=4
        Minimax only: K, the steps on g for each step on f.
    convexity_penalty : float, default=0.1
        Minimax only: λ, the multiplier of the squared negative weights of g.
    warm_start : bool, default=False
        Start from the earlier fit's network.
    random_state : int, RandomState or None, default=None
        Seeds the network and the batches. The held-out rows do not depend on it.
    device : str, default="cpu"
        Where torch trains. The fitted map is stored on the CPU, and large batches are evaluated
        on this device if it is an available CUDA device.
    verbose : bool, default=False
        Show a progress bar.

    Attributes
    ----------
    target_ : {"X_target", "y", "normal", "barycenter"}
        Where the target came from.
    metric_ : {"euclidean", "standardized", "rank"}
        The metric used.
    n_components_ : int
        The dimension of the subspace on which the network acts: all that the target spans, unless
        there are over 128 columns and few rows for each.
    matched_columns_ : ndarray of int
        The indices, in X, of the columns that were matched to the target's.
    target_shares_ : ndarray of shape (n_groups,) or (n_categories, n_groups)
        With `target_groups` or `n_clusters`: the source's estimated fraction of each group, by
        sorted label. Categorical conditions give a row each, in sorted order.
    cost_ : float
        The mean of ‖T(x) − x‖² over the source: an estimate of W₂², with no factor ½.
    dual_cost_ : float
        W₂² in the metric's units, from the dual on held-out rows: a lower bound, up to
        sampling noise.
    minimization_gap_ : float
        Minimax only: ε₁, by how much g falls short of its best response to f, on held-out rows.
    n_iter_ : int
        Training steps taken; for a barycenter, those of its last round.
    loss_curve_ : list of float
        The mean training loss between checks, on the training scale.
    validation_scores_ : list of float
        At each check, how far the held-out semi-dual was below the best affine map's.
    n_features_in_ : int
        The number of features seen in `fit`, conditions included.
    feature_names_in_ : ndarray of shape (n_features,)
        Their names, when X had names that are all strings.

    References
    ----------
    Makkuva, Taghvaei, Oh and Lee, "Optimal transport mapping via input convex neural
    networks", ICML 2020.

    Examples
    --------
    >>> import numpy as np
    >>> from skot import ICNNTransport
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> transport = ICNNTransport(random_state=0).fit(X, X + [3, 4])
    >>> round(transport.cost_)
    25
    """

    __module__ = "skot"
    # A Pipeline would hand these to `score` untransformed, so they go there only if asked for.
    __metadata_request__score = {"X_target": False, "target_weight": False, "target_groups": False}

    def __init__(
        self,
        hidden_layer_sizes: UserData = "auto",
        *,
        solver: Literal["semidual", "minimax"] = "semidual",
        target: Literal["auto", "normal", "barycenter"] = "auto",
        metric: Metric | Literal["auto"] = "auto",
        match_marginals: bool | Literal["auto"] = "auto",
        conditions: UserData = None,
        keep_conditions: bool = True,
        n_clusters: int | None = None,
        max_iter: int | Literal["auto"] = "auto",
        batch_size: int | Literal["auto"] = "auto",
        learning_rate: float | Literal["auto"] = "auto",
        validation_fraction: float | Literal["auto"] = "auto",
        n_inner: int = 4,
        convexity_penalty: float = 0.1,
        warm_start: bool = False,
        random_state: Seed = None,
        device: "str | torch.device" = "cpu",
        verbose: bool = False,
    ) -> None:
        self.hidden_layer_sizes = hidden_layer_sizes
        self.solver = solver
        self.target = target
        self.metric = metric
        self.match_marginals = match_marginals
        self.conditions = conditions
        self.keep_conditions = keep_conditions
        self.n_clusters = n_clusters
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.validation_fraction = validation_fraction
        self.n_inner = n_inner
        self.convexity_penalty = convexity_penalty
        self.warm_start = warm_start
        self.random_state = random_state
        self.device = device
        self.verbose = verbose

    def fit(
        self,
        X: UserData,
        y: UserData = None,
        *,
        X_target: UserData = None,
        sample_weight: UserData = None,
        target_weight: UserData = None,
        target_groups: UserData = None,
    ) -> Self:
        """Learn the map from the distribution of X onto the target's.

        Parameters
        ----------
        X : {array-like, sparse matrix, AnnData} of shape (n_samples, n_features)
            The source. Its columns hold numbers, times or labels, and may have NaN. An AnnData
            stands for its `X`, followed by any columns of `obs` that `conditions` names.
        y : array-like, default=None
            The target if it is 2-D and `X_target` is not given. Otherwise labels, ignored.
        X_target : array-like, sparse matrix or AnnData, default=None
            The target. DataFrames match by column name. It may lack conditions.
        sample_weight : array-like of shape (n_samples,), default=None
            The source rows' weights.
        target_weight : array-like of shape (n_target_samples,), default=None
            The target rows' weights.
        target_groups : array-like of shape (n_target_samples,), default=None
            The target rows' labels, such as their classes. The groups' proportions are then left
            free, so that the source keeps its own composition.

        Returns
        -------
        self : object
            The fitted estimator.
        """
        return self._fit(
            X, TargetArguments(y, X_target, target_weight, target_groups), sample_weight
        )

    def _fit(
        self,
        X: UserData,
        arguments: TargetArguments,
        sample_weight: UserData,
        groups: Array | None = None,
    ) -> Self:
        """`groups` numbers the source's rows that count as one observation."""
        with self._fit_atomically(("semidual", "minimax"), self.warm_start) as previous:
            X = as_table(X, "X", self.conditions, accept_sparse=True)
            self._check_features(X, reset=True)
            if arguments.groups is not None and self.n_clusters is not None:
                raise ValueError(
                    "Pass either target_groups or n_clusters; got both, with "
                    f"n_clusters={self.n_clusters}."
                )
            data = read_fit_input(X, sample_weight, arguments, self.conditions, self.target)
            if groups is not None:
                data = data._replace(source=data.source._replace(group=groups))
            self._set_fitted_attributes(self._fit_map(data, previous))
            self.target_ = data.origin
        return self

    def _fit_map(self, data: FitInput, previous: Self | None) -> "TransportFitResult":
        from skot._training import enable_autograd
        from skot.transport.fit.barycenter import fit_onto_barycenter
        from skot.transport.fit.normal import fit_onto_normal
        from skot.transport.fit.sample import fit_onto_sample
        from skot.transport.fit.stages import WarmStartState

        start = None
        if previous is not None and previous._networks_ is not None:
            start = WarmStartState(previous._model_, previous._networks_)
        fit_functions = {"normal": fit_onto_normal, "barycenter": fit_onto_barycenter}
        with enable_autograd():
            return fit_functions.get(data.origin, fit_onto_sample)(data, read_settings(self), start)

    def _set_fitted_attributes(self, fit: "TransportFitResult") -> None:
        training_result, report = fit.training_result, fit.training_result.trained.report
        self._model_: TransportMap = fit.model
        self._networks_: list[ICNNParameters] | None = training_result.trained.networks
        self._layout_ = training_result.pair.layout
        self._scoring_, self._patterns_ = fit.scoring, fit.patterns

        self.metric_ = training_result.metric
        self.n_components_ = len(fit.model.gradient.coordinates.std)
        self.matched_columns_ = np.array(self._layout_.movable)[fit.matched]
        self.cost_, self.dual_cost_ = fit.cost, fit.dual_cost
        self.n_iter_, self.loss_curve_ = report.n_iter, report.loss_curve
        squared_unit = float(fit.model.gradient.coordinates.squared_units[-1])
        self.validation_scores_ = [-squared_unit * loss for loss in report.validation_losses]
        if self.solver == "minimax":
            self.minimization_gap_ = squared_unit * report.minimization_gap
        if training_result.proportions is not None:
            self.target_shares_ = training_result.proportions.get_source_proportions(
                training_result.pair, fit.model.encoder
            )

    def _check_features(self, X: UserData, reset: bool) -> None:
        if not isinstance(X, AnnotatedMatrix):
            validate_data(self, X, reset=reset, skip_check_array=True)
        elif reset:
            self.n_features_in_, self.feature_names_in_ = X.shape[1], np.array(X.columns, object)
        elif X.columns != (self._layout_.names or X.columns[: self.n_features_in_]) or (
            X.shape[1] != self.n_features_in_
        ):
            raise ValueError(
                f"X must have the {self.n_features_in_} var_names and conditions of fit, in their "
                f"order; it has {X.shape[1]}, starting with {X.columns[:3]}."
            )

    def _validate_input(self, X: UserData, allow_unseen: bool = False) -> tuple[Table, Array]:
        """Return the table, and the codes of its conditions."""
        check_is_fitted(self)
        X = self._layout_.as_table(X, "X")
        self._check_features(X, reset=False)
        _validation.check_column_order(self._layout_.names, X)
        table = self._layout_.read(X, "X", allow_unseen)
        return table, self._model_.encoder.check_conditions(self._layout_, table)

    def _get_model(self, table: Table) -> "TransportMap":
        return self._model_.select_device(self.device, table.values.shape[0])

    def _move_rows(self, table: Table, codes: Array) -> Array:
        is_sparse = sparse.issparse(table.values) and self._layout_.mostly_zero[1]
        return self._get_model(table).forward(table.values, codes, is_sparse)

    def _make_output_table(self, moved: Array, table: Table) -> Table:
        return Table(moved, table.conditions if self.keep_conditions else {})

    def _write_table(self, table: Table, is_typed: bool, X: UserData = None) -> Array:
        """Return the table in the container that `set_output` names."""
        library = _validation.get_output_container(self)
        if library == "pandas" or library == "polars":
            return write_frame(self._layout_, table, is_typed, library, X)  # type: ignore[arg-type]
        return write_array(self._layout_, table, is_typed)

    def transform(self, X: UserData) -> Array:
        """Move rows from the source's distribution to the target's.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        Z : ndarray of shape (n_samples, n_features)
            The moved rows, in the target's units; float32 if X is. Conditions stay as they
            were. With labels among the columns the dtype is object: `set_output` keeps dtypes.
            A cell that is NaN stays so. It is sparse if X is, and the target is mostly zeros.
        """
        table, codes = self._validate_input(X)
        moved = self._move_rows(table, codes)
        output = self._make_output_table(moved, table)
        return _match_sparse_type(self._write_table(output, self._layout_.has_target_labels, X), X)

    def inverse_transform(self, X: UserData) -> Array:
        """Move rows from the target's distribution back to the source's.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            Rows in the target's units, with their conditions.

        Returns
        -------
        X_source : ndarray of shape (n_samples, n_features)
            Rows that `transform` sends to X. They keep the source's values and bounds. At a
            point mass of the target, or if it is flat, they are not unique.
        """
        check_is_fitted(self)
        table = self._layout_.read_target(X, "X")
        codes = self._model_.encoder.check_conditions(self._layout_, table)
        is_sparse = sparse.issparse(table.values) and self._layout_.mostly_zero[0]
        back = self._get_model(table).inverse(table.values, codes, is_sparse=is_sparse)
        return _match_sparse_type(
            write_array(self._layout_, Table(back, table.conditions), True), X
        )

    def interpolate(self, X: UserData, t: float) -> Array:
        """Move rows part of the way, along the geodesic: (1 − t)·x + t·T(x).

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.
        t : float
            0 is the source and 1 the target.

        Returns
        -------
        Z : ndarray of shape (n_samples, n_features)
            The moved rows.
        """
        table, codes = self._validate_input(X)
        t = _validation.check_number(t, "t")
        moved = self._move_rows(table, codes)
        between = self._make_output_table((1 - t) * table.values + t * moved, table)
        return write_array(self._layout_, between, self._layout_.has_target_labels)

    def potential(self, X: UserData) -> Array:
        """Evaluate the convex potential g, which is zero at the source's centre.

        It is a function of the metric's coordinates, and leaves out the matching of columns.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        g : ndarray of shape (n_samples,)
            Its values.
        """
        table, codes = self._validate_input(X)
        return self._get_model(table).compute_potential(table.values, codes)

    def jacobian(self, X: UserData) -> Array:
        """Evaluate the Jacobian of `transform`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        J : ndarray of shape (n_samples, d, d)
            Over the d transported columns. Under the Euclidean metric and with no column
            matched it is g's Hessian: symmetric, and positive definite unless the target is flat.
        """
        table, codes = self._validate_input(X)
        return self._get_model(table).compute_jacobian(table.values, codes)

    def log_det_jacobian(self, X: UserData) -> Array:
        """Evaluate the logarithm of the Jacobian's determinant.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        log_det : ndarray of shape (n_samples,)
            How much the map expands volume at each row; −inf at a point mass or for a flat
            target.
        """
        table, codes = self._validate_input(X)
        return self._get_model(table).compute_log_det_jacobian(table.values, codes)

    def score(
        self,
        X: UserData,
        y: UserData = None,
        *,
        X_target: UserData = None,
        sample_weight: UserData = None,
        target_weight: UserData = None,
        target_groups: UserData = None,
    ) -> float:
        """Measure the map on new rows. Higher is better.

        With the normal target this is the mean log-likelihood. Otherwise it is minus the
        semi-dual, −mean g(x) − mean g*(y), for which the target rows that `fit` held out are used
        if none are given. That does not compare across preprocessing, `metric`, `n_clusters` or
        `validation_fraction`.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            New source rows.
        y : array-like, default=None
            As in `fit`; ignored if `fit` took its target from `X_target`.
        X_target : array-like of shape (n_target_samples, n_features), default=None
            New target rows.
        sample_weight : array-like of shape (n_samples,), default=None
            The source rows' weights.
        target_weight : array-like of shape (n_target_samples,), default=None
            The target rows' weights.
        target_groups : array-like of shape (n_target_samples,), default=None
            The new target rows' labels, if `fit` had such labels.

        Returns
        -------
        score : float
            The mean log-likelihood, or minus the semi-dual.
        """
        table, codes = self._validate_input(X, allow_unseen=True)
        from skot.transport.scoring import compute_score

        y = None if self.target_ == "X_target" else y
        rule = self.target if X_target is None else "auto"
        origin = choose_origin(self._layout_, table.values, y, X_target, rule)
        source = make_source_sample(table, codes, sample_weight)
        arguments = TargetArguments(y, X_target, target_weight, target_groups)
        return compute_score(
            self._get_model(table), self._layout_, self._scoring_, source, origin, arguments
        )

    @available_if(_has_density)
    def score_samples(self, X: UserData) -> Array:
        """Evaluate the source's log-density, given the conditions. Needs the normal target.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The rows.

        Returns
        -------
        log_density : ndarray of shape (n_samples,)
            log N(T(x)) + log det T′(x). A tied cell contributes its probability, and a missing
            one is integrated out.
        """
        table, codes = self._validate_input(X, allow_unseen=True)
        return self._get_model(table).compute_log_density(table.values, codes)

    @available_if(_has_density)
    def sample(
        self, n_samples: int = 1, random_state: Seed = None, conditions: UserData = None
    ) -> Array:
        """Draw new rows from the source's distribution. Needs the normal target.

        Parameters
        ----------
        n_samples : int, default=1
            How many.
        random_state : int, RandomState or None, default=None
            Seeds the draws.
        conditions : array-like, dict or DataFrame, default=None
            One value of each condition, or a row for each draw. None draws them from those of
            `fit`.

        Returns
        -------
        X : ndarray of shape (n_samples, n_features)
            The draws, with their conditions, labels and missing cells. It is a DataFrame if
            `set_output` asks for one.
        """
        check_is_fitted(self)
        from skot.transport.sampling import draw_rows

        n_samples, rng = (
            _validation.check_count(n_samples, "n_samples"),
            check_random_state(random_state),
        )
        table = draw_rows(
            self._model_, self._layout_, self._patterns_, n_samples, conditions, rng, self.device
        )
        return self._write_table(table, is_typed=True)

    def _invert_draws(self, normal: Array, codes: Array) -> Array:
        """Return the rows of given normal draws, as `sample` would, under numeric conditions."""
        from skot.transport.model import DRAW_TOLERANCE

        model = self._model_.select_device(self.device, len(normal))
        return model.inverse(normal, codes, DRAW_TOLERANCE)

    def get_feature_names_out(self, input_features: UserData = None) -> Array:
        """Name the output's columns.

        Parameters
        ----------
        input_features : array-like of str, default=None
            The names of X's columns, if `fit` saw none.

        Returns
        -------
        names : ndarray of str
            Those names, without the conditions' unless `keep_conditions`.
        """
        names = super().get_feature_names_out(input_features)
        return names if self.keep_conditions else names[self._layout_.movable]

    def to_torch(self) -> "nn.Module":
        """Return a copy of the map as a differentiable torch module.

        Returns
        -------
        module : torch.nn.Module
            Does what `transform` does, in float64 whatever its input's dtype. It supports
            `torch.export`, `jit.trace`, `vmap` and `jacrev`. A label or a category is given as
            its index in ``module.labels[column]``, where a condition's are sorted by value, and a
            time as the number that `fit` read it as. It takes NaN in the columns that had some in
            `fit`.
        """
        from skot._training import enable_autograd
        from skot.transport.module import TransportModule

        check_is_fitted(self)
        with enable_autograd():
            return TransportModule(self._model_, self._layout_, self.keep_conditions)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = self.conditions is None  # a condition may not be NaN
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
