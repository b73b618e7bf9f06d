"""Cross-fitting: a model for each fold, and out-of-fold predictions."""

from collections.abc import Callable
from numbers import Integral
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from sklearn import get_config
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import check_cv
from sklearn.pipeline import Pipeline
from sklearn.utils import _safe_indexing
from sklearn.utils.metadata_routing import get_routing_for_object
from sklearn.utils.parallel import Parallel, delayed
from tqdm.auto import tqdm

from skot._arrays import Array, UserData
from skot._table.folds import assign_folds

Folds: TypeAlias = list[tuple[Array, Array]]

_MANY_ROWS, _FEW_ROWS = 3000, 100  # outside these, ten folds gain too little over five


class CrossFitOptions(NamedTuple):
    seed: int
    n_jobs: int | None
    verbose: bool

    def get_seed(self, fit_index: int) -> int:
        return (self.seed + fit_index) % 2**31


class TrainingSet(NamedTuple):
    X: UserData
    y: Array
    weight: Array | None
    groups: Array | None = None

    def fit_clone(self, learner: BaseEstimator, rows: Array | None = None) -> BaseEstimator:
        X, y, weight, groups = (
            part if part is None or rows is None else _safe_indexing(part, rows) for part in self
        )
        arguments = {} if weight is None else {_name_weight_argument(learner): weight}
        is_routed = groups is not None and get_config()["enable_metadata_routing"]
        if is_routed and get_routing_for_object(learner).consumes("fit", ["groups"]):
            arguments["groups"] = groups
        return clone(learner).fit(X, y, **arguments)


def _name_weight_argument(learner: BaseEstimator) -> str:
    if isinstance(learner, Pipeline) and not get_config()["enable_metadata_routing"]:
        return f"{learner.steps[-1][0]}__{_name_weight_argument(learner[-1])}"
    return "sample_weight"


def make_folds(
    cv: UserData | Literal["auto"], X: UserData, y: Array, groups: Array | None, seed: int
) -> Folds:
    """Return shuffled folds that keep each group together, or else the splitter's own."""
    index = np.arange(len(y))
    group = index if groups is None else np.unique(groups, return_inverse=True)[1]
    if not (cv is None or isinstance(cv, str | Integral)):
        splitter = check_cv(cv)
        # scikit-learn warns if a splitter gets groups that it ignores.
        is_routed = hasattr(splitter, "get_metadata_routing")
        takes_groups = not is_routed or get_routing_for_object(splitter).consumes(
            "split", ["groups"]
        )
        splits = splitter.split(X, y, group if takes_groups else None)
        folds = [(index[train], index[test]) for train, test in splits]
        if groups is not None and any(np.isin(group[b], group[a]).any() for a, b in folds):
            raise ValueError(
                f"cv={type(cv).__name__} puts rows of one of the groups on both sides of a split. "
                "Pass a splitter that reads groups, such as GroupKFold, or a number of folds."
            )
        return folds
    group_count = group.max() + 1
    default = min(10 if _FEW_ROWS < len(y) <= _MANY_ROWS else 5, group_count)
    fold_count = int(cv) if isinstance(cv, Integral) else default
    if not 2 <= fold_count <= group_count:
        raise ValueError(
            f"cv={cv!r} needs at least 2 folds, and no more than the {group_count} distinct groups."
        )
    fold = assign_folds(group, fold_count, np.random.default_rng(seed))
    return [(index[fold != k], index[fold == k]) for k in range(fold_count)]


def cross_fit(
    make_learner: Callable[[int], BaseEstimator],
    data: TrainingSet,
    X: UserData,
    folds: Folds,
    options: CrossFitOptions,
    refit: bool = True,
) -> tuple[list[BaseEstimator], Array]:
    """Train on each fold's rows of `data`, and predict its test rows of X, with NaN for the others.

    `make_learner` takes the fold's index, or `len(folds)` for the fit to all rows. Returns that
    model if `refit`, or else each fold's.
    """
    splits = [*folds, *[(None, None)] * refit]
    learners = list(map(make_learner, range(len(splits))))
    jobs = (delayed(_fit_fold)(learner, data, X, *fold) for learner, fold in zip(learners, splits))
    results = Parallel(options.n_jobs, return_as="generator")(jobs)
    name, models = type(learners[0]).__name__, list[BaseEstimator]()
    predictions = np.full((X.shape[0], *data.y.shape[1:]), np.nan)
    progress = tqdm(results, name, len(splits), disable=not options.verbose, unit="fold")
    for (model, predicted), (_, test) in zip(progress, splits, strict=True):
        models = [model] if refit else [*models, model]
        if test is not None:
            predictions[test] = np.reshape(predicted, predictions[test].shape)
    return models, predictions


def _fit_fold(
    learner: BaseEstimator, data: TrainingSet, X: UserData, train: Array | None, test: Array | None
) -> tuple[BaseEstimator, Array | None]:
    model = data.fit_clone(learner, train)
    return model, None if test is None else model.predict(_safe_indexing(X, test))
