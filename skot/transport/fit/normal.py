"""The map onto the standard normal, which gives a density."""

from dataclasses import replace

import numpy as np

from skot._table.duplicates import canonicalize_sample
from skot._table.sample import draw_normal_sample
from skot.transport.columns import metric as metrics
from skot.transport.columns.categories import Categories
from skot.transport.columns.marginal import estimate_supports
from skot.transport.columns.missing import complete_sample
from skot.transport.columns.nominal import fit_label_model, fit_missingness_model
from skot.transport.columns.outliers import drop_outliers, find_outliers
from skot.transport.fit.matching import map_source_rows, match_density_marginals, match_target
from skot.transport.fit.report import TransportFitResult, measure_map
from skot.transport.fit.stages import (
    PreprocessedSample,
    WarmStartState,
    hold_out_rows,
    learn_map,
    mark_replicates,
    pair_and_encode,
)
from skot.transport.inputs import FitInput
from skot.transport.model import TransportMap
from skot.transport.sampling import RowPatterns
from skot.transport.settings import TransportSettings

_MIN_VALIDATION_DRAWS = 128


def fit_onto_normal(
    data: FitInput, settings: TransportSettings, start: WarmStartState | None
) -> TransportFitResult:
    # 1. Choose the metric. Ranks have no outliers.
    layout = data.layout
    complete, is_missing = complete_sample(data.source, layout, "X")
    source = mark_replicates(canonicalize_sample(complete), layout, settings)
    supports, is_far = estimate_supports(source, layout.label_columns), source.validation
    if settings.metric == "auto":
        settings = replace(settings, metric=metrics.choose_density_metric(source, supports))
    if settings.metric != "rank":
        (outliers,) = find_outliers([source], layout)
        source, is_far = drop_outliers(source, outliers, layout, "X from the density")
        if outliers.clusters:
            supports = estimate_supports(source, layout.label_columns)

    # 2. Pair the rows with normal draws, under each value of the conditions.
    normal = draw_normal_sample(source)
    source, normal = hold_out_rows([source, normal], [is_far, normal.validation], layout, settings)
    if layout.positions:  # each held-out draw is copied under several conditions
        normal.validation[max(_MIN_VALIDATION_DRAWS, source.validation.sum() // 4) :] = False
    pairs = pair, encoder, _ = pair_and_encode(
        source, normal, list(range(len(layout.positions))), layout
    )

    # 3. Convert the rows to working coordinates, and train.
    ones, may_match = np.ones(len(supports)), settings.match_marginals is not False
    unit = metrics.compute_pooled_std(source) if settings.metric == "standardized" else ones
    if settings.metric == "rank" or (may_match and any(map(metrics.has_intervals, supports))):
        working = metrics.fit_density_coordinates(
            pair.source,
            supports,
            Categories.from_sample(pair.source, encoder),
            encoder,
            None if settings.metric == "rank" else unit,
        )
    else:
        working = metrics.scale_sample(pair.source, unit)
    target = PreprocessedSample(
        pair.target, metrics.scale_sample(pair.target, ones), estimate_supports(normal)
    )
    result = learn_map(
        pairs, PreprocessedSample(pair.source, working, supports), target, settings, start
    )

    # 4. Match the columns, and model the unordered labels and the missing cells.
    model, matched, encoder = result.model, list[int](), result.model.encoder
    moved = map_source_rows(TransportMap.from_gradient(encoder, model.gradient), working.sample)
    if may_match:
        maps, matched = match_target(result, moved, settings.match_marginals is True)
        model = match_density_marginals(result, replace(model, matching=maps))
    model = replace(model, nominal=fit_label_model(pair.source, layout, encoder))
    fit = measure_map(result, model, matched, moved, data._replace(source=complete), settings)
    missingness = None
    if is_missing is not None:
        codes = pair.layout.recode_conditions(complete.conditions, layout)
        rows = complete._replace(conditions=codes)
        missingness = fit_missingness_model(rows, is_missing, layout, encoder)
    patterns = RowPatterns.from_sample(pair.source, missingness)
    return replace(fit, scoring=fit.scoring._replace(term=None), patterns=patterns)
