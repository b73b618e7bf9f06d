"""Cross-fitting: a model for each fold, and out-of-fold predictions."""

from numbers import Integral
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.model_selection import check_cv
from sklearn.utils import _safe_indexing
from sklearn.utils.parallel import Parallel, delayed
from tqdm.auto import tqdm

from skot._arrays import Array, UserData

Folds: TypeAlias = list[tuple[Array, Array]]

_MANY_ROWS, _FEW_ROWS = 3000, 100  # outside these, ten folds gain too little over five


class CrossFitOptions(NamedTuple):
    seed: int
    n_jobs: int | None
    verbose: bool


def make_folds(
    cv: UserData | Literal["auto"], X: UserData, y: Array, group: Array, seed: int
) -> Folds:
    """Return shuffled folds that keep each group together, or else the splitter's own."""
    if not (cv is None or isinstance(cv, str | Integral)):
        splitter = check_cv(cv)
        # scikit-learn warns if a splitter gets groups that it ignores.
        takes_groups = not hasattr(
            splitter, "get_metadata_routing"
        ) or splitter.get_metadata_routing().consumes("split", ["groups"])
        splits = splitter.split(X, y, group if takes_groups else None)
        return [(np.arange(len(y))[train], np.arange(len(y))[test]) for train, test in splits]
    group = np.unique(group, return_inverse=True)[1]
    group_count = group.max() + 1
    fold_count = (
        int(cv)
        if isinstance(cv, Integral)
        else min(10 if _FEW_ROWS < len(y) <= _MANY_ROWS else 5, group_count)
    )
    if not 2 <= fold_count <= group_count:
        raise ValueError(
            f"cv={cv!r} needs at least 2 folds, and no more than the {group_count} distinct groups."
        )
    fold = (np.random.default_rng(seed).permutation(group_count) % fold_count)[group]
    return [(np.flatnonzero(fold != k), np.flatnonzero(fold == k)) for k in range(fold_count)]


def cross_fit(
    learner: BaseEstimator,
    X: UserData,
    y: Array,
    folds: Folds,
    options: CrossFitOptions,
    is_seeded: bool = True,
) -> tuple[list[BaseEstimator], Array]:
    """Return each fold's model and the out-of-fold predictions, with NaN for a row in no fold."""
    learners = [clone(learner) for _ in folds]
    for k, model in enumerate(learners if is_seeded else []):
        model.set_params(random_state=(options.seed + k) % 2**31)
    jobs = (delayed(_fit_fold)(model, X, y, *fold) for model, fold in zip(learners, folds))
    results = Parallel(options.n_jobs, return_as="generator")(jobs)
    models, predictions = [], np.full(y.shape, np.nan)
    for (model, predicted), (_, test) in zip(
        tqdm(results, type(learner).__name__, len(folds), disable=not options.verbose, unit="fold"),
        folds,
        strict=True,
    ):
        models.append(model)
        predictions[test] = np.reshape(predicted, y[test].shape)
    return models, predictions


def predict_mean(models: list[BaseEstimator], X: Array) -> Array:
    return sum(model.predict(X) for model in models) / len(models)  # type: ignore[return-value]


def _fit_fold(
    model: BaseEstimator, X: UserData, y: Array, train: Array, test: Array
) -> tuple[BaseEstimator, Array]:
    model.fit(_safe_indexing(X, train), y[train])
    return model, model.predict(_safe_indexing(X, test))
