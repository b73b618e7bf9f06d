"""How alike two samples are: a way to see whether a map worked."""

import numpy as np
from sklearn.metrics import euclidean_distances, roc_auc_score
from sklearn.utils import Bunch

from skot._arrays import Array, UserData, iter_row_slices
from skot._table.containers import as_table
from skot._table.folds import assign_folds
from skot._table.labels import learn_columns
from skot._table.layout import Layout
from skot._table.sample import Sample, find_unique_conditions
from skot._validation import Seed, check_weights, draw_seed
from skot.transport.columns.marginal import Marginal

_KS_ROWS = 200_000  # a side: each measure uses at most so many, which bounds its time
_ENERGY_ROWS = 5000
_CLASSIFIER_ROWS, _CLASSIFIER_ENTRIES = 5000, 200_000
_N_FOLDS, _N_TREES = 3, 60


def compare_samples(
    A: UserData,
    B: UserData,
    *,
    sample_weight: UserData = None,
    target_weight: UserData = None,
    random_state: Seed = None,
) -> Bunch:
    """Measure how far apart two samples are, jointly and column by column.

    Compare rows that the map was not fitted on. Large samples are subsampled: to 200,000 rows
    each for the columns, and to 5,000 for the joint measures.

    Parameters
    ----------
    A : array-like of shape (n_samples, n_features)
        One sample, such as a map's output. It may hold labels and NaN.
    B : array-like of shape (n_target_samples, n_features)
        The other, such as the target. DataFrames match by column name.
    sample_weight : array-like of shape (n_samples,), default=None
        The weights of A's rows.
    target_weight : array-like of shape (n_target_samples,), default=None
        The weights of B's rows.
    random_state : int, RandomState or None, default=None
        Seeds the subsamples, the folds and the classifier.

    Returns
    -------
    comparison : Bunch
        auc : float
            The cross-validated AUC of boosted trees that tell the samples apart: 0.5 if they
            cannot, and 1 if they always can. It does not depend on the columns' units.
        energy_distance : float
            2·E‖a − b‖ − E‖a − a′‖ − E‖b − b′‖, in the columns' units. It is estimated without
            bias, so for samples of one distribution it may be slightly negative. Two different
            labels are 1 apart.
        ks_distance : ndarray of shape (n_features,)
            For each of A's columns, the largest gap between the two distribution functions.

    Examples
    --------
    >>> import numpy as np
    >>> from skot import compare_samples
    >>> A, B = np.random.default_rng(0).normal(size=(2, 1000, 2))
    >>> compare_samples(A, B + [0, 3], random_state=0).ks_distance.round(1)
    array([0. , 0.9])
    """
    layout = learn_layout(A, B)
    samples = read_samples(layout, A, B, sample_weight, target_weight)
    seed = draw_seed(random_state)
    rng, feature_count = np.random.default_rng(seed), samples[0].values.shape[1]

    def subsample_both(row_count: int) -> list[Sample]:
        return [_subsample_by_priority(sample, row_count, rng) for sample in samples]

    a, b = subsample_both(_KS_ROWS)
    columns = zip(a.values.T, b.values.T)
    return Bunch(
        auc=_compute_auc(
            subsample_both(min(_CLASSIFIER_ROWS, max(_CLASSIFIER_ENTRIES // feature_count, 500))),
            seed=seed,
        ),
        energy_distance=_compute_energy_distance(
            *_encode_for_distances(subsample_both(_ENERGY_ROWS), layout)
        ),
        ks_distance=np.array([_compute_ks_distance(x, y, a.weight, b.weight) for x, y in columns]),
    )


def read_samples(
    layout: Layout, A: UserData, B: UserData, a_weight: UserData, b_weight: UserData
) -> list[Sample]:
    """Both samples, with B's columns in A's order."""
    tables = _unify_precision(
        layout.read(as_table(A, "A"), "A").values, layout.read_target(B, "B").values
    )
    samples = []
    for values, weight, name in zip(
        tables, (a_weight, b_weight), ("sample_weight", "target_weight")
    ):
        checked = check_weights(weight, values, name)
        samples.append(Sample.from_arrays(values, values[:, :0], checked).normalize_weights())
        if len(samples[-1].weight) < _N_FOLDS:
            raise ValueError(
                f"Each sample needs at least {_N_FOLDS} rows of positive weight; got "
                f"{len(samples[-1].weight)}."
            )
    return samples


def learn_layout(*tables: UserData) -> Layout:
    """Return the layout of the first table, with the labels of all."""
    checked = [as_table(table, name) for table, name in zip(tables, "ABC")]
    return learn_columns(Layout.from_table(checked[0], None), checked, "A")


def _unify_precision(a: Array, b: Array) -> tuple[Array, Array]:
    """Round both to float32 in each column where one has that precision and the other has more."""
    a, b = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(over="ignore"):
        single = a.astype(np.float32), b.astype(np.float32)
    is_single = [((low == full) | np.isnan(full)).all(0) for low, full in zip(single, (a, b))]
    return np.where(is_single[1], single[0], a), np.where(is_single[0], single[1], b)


def _compute_ks_distance(x: Array, y: Array, x_weight: Array, y_weight: Array) -> float:
    """NaN counts as a value above all others."""
    first, second = (
        Marginal.from_column(np.nan_to_num(column, nan=1e300), weight)
        for column, weight in ((x, x_weight), (y, y_weight))
    )
    return first.compute_ks_distance(second)


def _encode_for_distances(samples: list[Sample], layout: Layout) -> list[Sample]:
    """Two different labels are 1 apart. A missing cell is 1 away from its column's mean."""
    values = np.vstack([sample.values for sample in samples])
    is_missing, blocks = np.isnan(values), []
    for j, column in enumerate(values.T):
        if j in layout.labels:
            blocks.append(
                (np.nan_to_num(column, nan=-1)[:, None] == np.arange(-1, len(layout.labels[j])))
                / np.sqrt(2)
            )
        elif is_missing[:, j].any():
            mean = np.nansum(column) / max(np.count_nonzero(~is_missing[:, j]), 1)
            blocks.append(np.c_[np.nan_to_num(column, nan=mean), is_missing[:, j]])
        else:
            blocks.append(column[:, None])
    parts = np.split(np.hstack(blocks), [len(samples[0].weight)])
    return [sample._replace(values=part) for sample, part in zip(samples, parts)]


def _subsample_by_priority(sample: Sample, row_count: int, rng: np.random.Generator) -> Sample:
    """Keep each row with a chance in proportion to its weight, and always keep the heavy ones."""
    if len(sample.weight) > row_count:
        priority = sample.weight / rng.uniform(1e-12, 1, len(sample.weight))
        order = np.argpartition(-priority, row_count)
        sample = sample.take(order[:row_count])
        sample = sample.replace_weights(np.maximum(sample.weight, priority[order[row_count]]))
    return sample._replace(values=sample.values.astype(np.float64))


def _compute_auc(samples: list[Sample], seed: int) -> float:
    from sklearn.ensemble import HistGradientBoostingClassifier

    a, b = samples
    values, _, weight, *_ = a.concatenate_rows(b)
    is_b = np.arange(len(weight)) >= len(a.weight)
    trees = HistGradientBoostingClassifier(
        max_iter=_N_TREES,
        max_leaf_nodes=15,
        min_samples_leaf=int(np.clip(min(len(a.weight), len(b.weight)) // 5, 1, 20)),
        early_stopping=False,
        random_state=seed,
    )
    # The copies of a row stay in one fold, or they would be recognised. Only a frequent row is a
    # feature of the distribution, which the trees should learn.
    _, group = find_unique_conditions(np.nan_to_num(values, nan=1e300))
    is_frequent = np.bincount(group)[group] > max(10, len(group) / 100)
    group = np.unique(
        np.where(is_frequent, -1 - np.arange(len(group)), group), return_inverse=True
    )[1]
    # Folds are stratified by which samples a group occurs in.
    fraction = np.bincount(group, is_b) / np.bincount(group)
    stratum = np.sign(fraction) + (fraction == 1)
    fold = assign_folds(group, _N_FOLDS, np.random.default_rng(seed), stratum)
    scores = []
    for test in fold == np.arange(_N_FOLDS)[:, None]:
        if np.ptp(1 * is_b[test]) if test.any() else False:
            trees.fit(values[~test], is_b[~test], sample_weight=weight[~test] / weight.mean())
            margin = trees.decision_function(values[test]).round(6)
            scores.append(roc_auc_score(is_b[test], margin, sample_weight=weight[test]))
    # With no fold to score, the samples are distinct constants.
    return float(np.mean(scores)) if scores else 1.0


def _compute_energy_distance(a: Sample, b: Sample) -> float:
    center = a.weight @ a.values

    def sum_distances(first: Sample, second: Sample) -> float:
        others: Array = second.values - center
        return sum(
            first.weight[rows]
            @ euclidean_distances(first.values[rows] - center, others)
            @ second.weight
            for rows in iter_row_slices(len(first.weight), len(others))
        )

    within = sum(sum_distances(s, s) / max(1 - s.weight @ s.weight, 1e-12) for s in (a, b))
    return float(2 * sum_distances(a, b) - within)
