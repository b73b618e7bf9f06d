"""The map onto a second sample."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from skot._arrays import Array, has_nan
from skot._table.duplicates import canonicalize_sample
from skot._table.layout import Layout
from skot._table.sample import Sample
from skot.transport.columns import metric as metrics
from skot.transport.columns.categories import Categories
from skot.transport.columns.marginal import Support, estimate_supports
from skot.transport.columns.missing import complete_sample
from skot.transport.columns.outliers import drop_outliers, find_outliers
from skot.transport.conditions.proportions import (
    GroupProportions,
    cluster_sample,
    fit_group_proportions,
)
from skot.transport.fit.matching import match_source_marginals, match_target, split_source_ties
from skot.transport.fit.report import TransportFitResult, measure_map
from skot.transport.fit.stages import (
    MapTrainingResult,
    Pairs,
    PreprocessedSample,
    WarmStartState,
    hold_out_rows,
    learn_map,
    mark_replicates,
    pair_and_encode,
)
from skot.transport.inputs import FitInput, TargetSample
from skot.transport.settings import TransportSettings


def fit_onto_sample(
    data: FitInput, settings: TransportSettings, start: WarmStartState | None
) -> TransportFitResult:
    assert data.target is not None
    layout, target = data.layout, data.target
    _check_empty_columns(data.source, target.sample, layout, data.origin)
    samples = [
        complete_sample(sample, layout, name)[0]
        for sample, name in ((data.source, "X"), (target.sample, data.origin))
    ]
    data = data._replace(source=samples[0])
    samples = [canonicalize_sample(sample, settings.metric == "rank") for sample in samples]
    supports = [estimate_supports(sample, layout.label_columns) for sample in samples]
    if settings.metric == "auto":
        metric = metrics.choose_pair_metric(supports[0] + supports[1], bool(layout.labels))
        settings = replace(settings, metric=metric)
    target = target._replace(sample=samples[1])
    result = learn_sample_map(samples[0], target, supports, layout, settings, start)
    return finish_sample_map(result, data, settings)


def learn_sample_map(
    source: Sample,
    target: TargetSample,
    supports: list[list[Support]],
    layout: Layout,
    settings: TransportSettings,
    start: WarmStartState | None,
) -> MapTrainingResult:
    """Learn ∇g between two complete samples in canonical order, under a given metric."""
    # 1. Find the limits of the source's bulk, and drop the target's outliers. Ranks have none.
    samples, bulk = [source, target.sample], None
    is_far = [np.zeros(len(sample.weight), bool) for sample in samples]
    if settings.metric != "rank":
        own, other = find_outliers(samples, layout)
        bulk = own.compute_bulk_limits(source.values) if own.clusters else None
        is_far[0] = own.is_far
        samples[1], is_far[1] = drop_outliers(
            samples[1], other, layout, "the target that have no counterpart in X"
        )
        if samples[1] is not target.sample:
            supports = [supports[0], estimate_supports(samples[1], layout.label_columns)]
    samples = [mark_replicates(sample, layout, settings) for sample in samples]
    samples = hold_out_rows(samples, is_far, layout, settings)

    # 2. Give both samples one distribution of conditions, and free the target's proportions.
    unit = np.ones(len(layout.movable))
    if settings.metric != "euclidean":
        unit = metrics.compute_pooled_std(_clip_sample(samples[0], bulk), samples[1])
    groups, centers = target.groups, None
    if settings.n_clusters is not None:
        samples[1], centers = cluster_sample(
            samples[1], settings.n_clusters, unit, settings.seed, _clip_sample(samples[0], bulk)
        )
        groups = list(range(len(centers)))
    pairs = pair, encoder, _ = pair_and_encode(samples[0], samples[1], target.missing, layout)
    if groups is not None:
        clipped = replace(pair, source=_clip_sample(pair.source, bulk))
        clipped, by_category = fit_group_proportions(clipped, encoder, len(groups), unit)
        pair = replace(clipped, source=pair.source)
        pairs = Pairs(pair, encoder, GroupProportions(groups, by_category, centers, unit))

    # 3. Convert them to the metric's working coordinates, and train.
    if settings.metric == "rank":
        categories = [Categories.from_sample(item, encoder) for item in (pair.source, pair.target)]
        is_broadcast = pair.pairing.source_is_broadcast, pair.target_is_condition_independent
        categories = [
            item.merge() if flag else item for item, flag in zip(categories, is_broadcast)
        ]
        working = [
            metrics.rank_sample(*arguments, encoder)
            for arguments in zip((pair.source, pair.target), supports, categories)
        ]
    else:
        working = [metrics.scale_sample(pair.source, unit, bulk)]
        working.append(metrics.scale_sample(pair.target, unit))
    source_part = PreprocessedSample(pair.source, working[0], supports[0])
    target_part = PreprocessedSample(pair.target, working[1], supports[1])
    return learn_map(pairs, source_part, target_part, settings, start)


def finish_sample_map(
    result: MapTrainingResult, data: FitInput, settings: TransportSettings
) -> TransportFitResult:
    """Split the source's ties, match the columns in both directions, and measure the map."""
    result, moved = split_source_ties(result, settings.match_marginals is not False)
    model, matched = result.model, list[int]()
    if settings.match_marginals is not False:
        maps, matched = match_target(result, moved, settings.match_marginals is True)
        model = match_source_marginals(result, replace(model, matching=maps))
    return measure_map(result, model, matched, moved, data, settings)


def _clip_sample(sample: Sample, limits: Array | None) -> Sample:
    if limits is None:
        return sample
    if not sparse.issparse(sample.values):
        return sample._replace(values=np.clip(sample.values, *limits))
    values = sparse.csr_array(sample.values, copy=True)
    values.data = np.clip(values.data, *limits[:, values.indices])
    return sample._replace(values=values)


def _check_empty_columns(source: Sample, target: Sample, layout: Layout, name: str) -> None:
    if not has_nan(target.values):
        return
    is_empty = [np.isnan(np.fmin.reduce(s.select_dense_rows().values)) for s in (source, target)]
    if (is_lost := is_empty[1] & ~is_empty[0]).any():
        column = layout.get_column_label(layout.movable[is_lost.argmax()])
        raise ValueError(f"{name} has only NaN in {column}, in which X has values to transport.")
