"""A class for each kind of target, which holds the steps of a fit that differ between them."""

import warnings
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from skot._arrays import Array
from skot._table.duplicates import canonicalize_sample
from skot._table.layout import Layout
from skot._table.sample import Sample, draw_normal_sample, split_rows
from skot._training import enable_autograd
from skot.transport.brenier.parameters import ICNNParameters
from skot.transport.columns import metric as metrics
from skot.transport.columns.marginal import Support
from skot.transport.columns.metric import Categories, MetricSpaceSample
from skot.transport.columns.missing import complete_sample
from skot.transport.columns.nominal import fit_nominal_model
from skot.transport.columns.outliers import FilteredSample, remove_outliers
from skot.transport.conditions.encoder import Encoder
from skot.transport.conditions.pairing import Pair
from skot.transport.fit.barycenter import find_barycenter
from skot.transport.fit.matching import (
    TransportFitResult,
    finalize_map,
    map_source_rows,
    match_density_marginals,
    match_source_marginals,
    split_source_ties,
)
from skot.transport.fit.stages import MapTrainingResult, WarmStartState, learn_map
from skot.transport.inputs import FitInput, TargetSample
from skot.transport.model import TransportMap
from skot.transport.settings import Metric, TransportSettings


@dataclass(frozen=True)
class SampleTarget:
    """The distribution of a second sample."""

    target: TargetSample
    is_ordered: bool = False  # whether its rows are already in the order that fixes the split

    def fit_map(
        self, data: FitInput, settings: TransportSettings, start: WarmStartState | None
    ) -> TransportFitResult:
        return _finalize_sample_map(
            learn_map(data.source, self, data.layout, settings, start), data, settings
        )

    def is_rank_invariant(self, settings: TransportSettings) -> bool:
        return settings.metric == "rank"

    def clean_samples(
        self, samples: list[Sample], layout: Layout, settings: TransportSettings
    ) -> list[FilteredSample]:
        cleaned = _remove_outliers(samples, layout, settings)
        _warn_of_dropped_rows(cleaned[1], layout, "the target that have no counterpart in X")
        return cleaned

    def get_sample(self, source: Sample, layout: Layout, by_rank: bool) -> TargetSample:
        if self.is_ordered:
            return self.target
        return self.target._replace(sample=canonicalize_sample(self.target.sample, by_rank))

    def choose_metric(self, source: Sample, supports: list[Support]) -> Metric:
        return "euclidean"

    def compute_column_std(self, source: Sample, target: Sample) -> Array:
        return metrics.compute_pooled_std(source, target)

    def get_cluster_count(self, settings: TransportSettings) -> int | None:
        return settings.n_clusters

    def convert_to_metric_space(
        self,
        pair: Pair,
        supports: list[list[Support]],
        encoder: Encoder,
        metric: Metric,
        std: Array,
    ) -> tuple[MetricSpaceSample, MetricSpaceSample]:
        if metric == "euclidean":
            return metrics.keep_coordinates(pair.source), metrics.keep_coordinates(pair.target)
        if metric == "standardized":
            return metrics.standardize_sample(pair.source, std), metrics.standardize_sample(
                pair.target, std
            )
        categories = _group_by_category(pair.source, encoder)
        source = metrics.rank_sample(pair.source, supports[0], categories, encoder, seed=0)
        if pair.target_is_condition_independent:
            categories = Categories([np.arange(len(pair.target.weight))], 0 * categories.choice)
        else:
            categories = _group_by_category(pair.target, encoder)
        return source, metrics.rank_sample(pair.target, supports[1], categories, encoder, seed=1)


@dataclass(frozen=True)
class NormalTarget:
    """The standard normal, onto which a map gives a density."""

    models_ties: bool  # under the metrics other than "rank"

    def clean_samples(
        self, samples: list[Sample], layout: Layout, settings: TransportSettings
    ) -> list[FilteredSample]:
        cleaned = _remove_outliers(samples, layout, settings)
        # New rows will fall in a cluster of measurements too, and normal scores can cover it.
        if settings.metric == "auto" and _has_dropped_measurements(samples[0], cleaned[0]):
            return _remove_outliers(samples, layout, replace(settings, metric="rank"))
        # A single row is no part of the distribution that `sample` should reproduce.
        if max(cleaned[0].dropped_counts.values(), default=0) > 1:
            _warn_of_dropped_rows(cleaned[0], layout, "X, which the density does not cover")
        return cleaned

    def fit_map(
        self, data: FitInput, settings: TransportSettings, start: WarmStartState | None
    ) -> TransportFitResult:
        result = learn_map(data.source, self, data.layout, settings, start)
        bare = TransportMap.from_gradient(result.model.encoder, result.model.gradient)
        moved = map_source_rows(bare, result.source.working.sample)
        fit = finalize_map(result, moved, match_density_marginals, data, settings)
        nominal = fit_nominal_model(result.source.sample, data.layout, fit.model.encoder)
        return replace(
            fit, model=replace(fit.model, nominal=nominal), scoring=fit.scoring._replace(term=None)
        )

    def is_rank_invariant(self, settings: TransportSettings) -> bool:
        return False

    def get_sample(self, source: Sample, layout: Layout, by_rank: bool) -> TargetSample:
        return TargetSample(draw_normal_sample(source), list(range(len(layout.positions))))

    def choose_metric(self, source: Sample, supports: list[Support]) -> Metric:
        return metrics.choose_density_metric(source, supports)

    def compute_column_std(self, source: Sample, target: Sample) -> Array:
        return metrics.compute_pooled_std(source)

    def get_cluster_count(self, settings: TransportSettings) -> int | None:
        return None

    def convert_to_metric_space(
        self,
        pair: Pair,
        supports: list[list[Support]],
        encoder: Encoder,
        metric: Metric,
        std: Array,
    ) -> tuple[MetricSpaceSample, MetricSpaceSample]:
        target = metrics.keep_coordinates(pair.target)
        has_ties = self.models_ties and any(map(metrics.has_intervals, supports[0]))
        if metric == "rank" or has_ties:
            categories, unit = (
                _group_by_category(pair.source, encoder),
                None if metric == "rank" else std,
            )
            return metrics.fit_density_coordinates(
                pair.source, supports[0], categories, encoder, unit
            ), target
        if metric == "standardized":
            return metrics.standardize_sample(pair.source, std), target
        return metrics.keep_coordinates(pair.source), target


class BarycenterTarget:
    """The Wasserstein barycenter of the source's conditional distributions."""

    def fit_map(
        self, data: FitInput, settings: TransportSettings, start: WarmStartState | None
    ) -> TransportFitResult:
        # Holding out the same rows on both sides cancels most of the validation loss's noise.
        make_target = partial(SampleTarget, is_ordered=True)
        result = find_barycenter(data.source, data.layout, settings, start, make_target)
        fit = _finalize_sample_map(result, data, settings)
        # Each candidate in a search has its own barycenter, so the score must not favor a small
        # one.
        target, term = result.target.working.sample, fit.scoring.term
        assert term is not None
        rows = target.values[split_rows(target).validation] - fit.model.gradient.origin.numpy().T
        term = term._replace(conjugates=term.conjugates - (rows**2).sum(1, keepdims=True) / 2)
        return replace(fit, scoring=fit.scoring._replace(term=term))


def fit_transport_map(
    data: FitInput,
    settings: TransportSettings,
    previous_map: TransportMap | None,
    previous_networks: list[ICNNParameters] | None,
) -> TransportFitResult:
    """Fit the map onto the target that `data` names, warm-started from any previous networks."""
    data = data._replace(source=complete_sample(data.source, data.layout, "X"))
    if data.target is not None:
        sample = complete_sample(data.target.sample, data.layout, data.origin)
        data = data._replace(target=data.target._replace(sample=sample))
    start = None
    if previous_map is not None and previous_networks is not None:
        start = WarmStartState(previous_map, previous_networks)
    target: SampleTarget | NormalTarget | BarycenterTarget
    if data.target is not None:
        target = SampleTarget(data.target)
    else:
        target = (
            BarycenterTarget()
            if data.origin == "barycenter"
            else NormalTarget(settings.match_marginals is not False)
        )
    with enable_autograd():
        return target.fit_map(data, settings, start)


def _remove_outliers(
    samples: list[Sample], layout: Layout, settings: TransportSettings
) -> list[FilteredSample]:
    if settings.metric == "rank":  # ranks have no outliers
        return [
            FilteredSample(sample, np.zeros(len(sample.weight), bool), {}) for sample in samples
        ]
    return remove_outliers(samples, layout)


def _has_dropped_measurements(sample: Sample, cleaned: FilteredSample) -> bool:
    """Return whether a column lost more distinct values than a sentinel on each side."""
    return any(
        len(np.unique(column[(column < kept.min()) | (column > kept.max())])) > 2
        for column, kept in (
            (sample.values[:, j], cleaned.sample.values[:, j]) for j in cleaned.dropped_counts
        )
    )


def _warn_of_dropped_rows(cleaned: FilteredSample, layout: Layout, description: str) -> None:
    if counts := cleaned.dropped_counts:
        columns = ", ".join(
            f"{count} in {layout.get_column_label(layout.movable[j])}"
            for j, count in counts.items()
        )
        warnings.warn(
            f"fit left out distant rows of {description}: {columns}. "
            'Set metric="rank" to keep them.',
            stacklevel=2,
        )


def _finalize_sample_map(
    result: MapTrainingResult, data: FitInput, settings: TransportSettings
) -> TransportFitResult:
    result, moved = split_source_ties(result, settings.match_marginals is not False)
    return finalize_map(result, moved, match_source_marginals, data, settings)


def _group_by_category(sample: Sample, encoder: Encoder) -> Categories:
    category = encoder.find_categories(sample.conditions)
    return Categories.from_rows(category, sample.weight, encoder.category_count)
