"""The stages that every fit shares: hold rows out, pair the samples, and train the potential."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.stats import rankdata

from skot._arrays import Array, Split, iter_row_slices
from skot._device import use_device
from skot._table.layout import Layout
from skot._table.replicates import find_replicate_groups
from skot._table.sample import (
    Sample,
    mark_validation_rows,
    split_rows,
)
from skot._training import as_tensor
from skot._validation import resolve_auto
from skot.transport.brenier.defaults import make_training_config
from skot.transport.brenier.gradient_map import GradientMap
from skot.transport.brenier.latent_transform import AffineTransform, LatentTransform
from skot.transport.brenier.parameters import ICNNParameters, PotentialParametrization
from skot.transport.brenier.problem import LatentProblem, LatentSample
from skot.transport.brenier.training import (
    MIN_REFIT_FRACTION,
    PotentialTrainingResult,
    make_affine_result,
    train_potential,
)
from skot.transport.columns.column_maps import ROW_ORDER, ColumnMaps
from skot.transport.columns.marginal import Support
from skot.transport.columns.metric import MetricSpaceSample
from skot.transport.conditions.effects import refine_knots
from skot.transport.conditions.encoder import EncodedConditions, Encoder
from skot.transport.conditions.moments import EncodedSample, fit_latent_transform
from skot.transport.conditions.pairing import Pair, pair_samples
from skot.transport.conditions.proportions import (
    GroupProportions,
)
from skot.transport.context import ConditionBatch
from skot.transport.model import TransportMap
from skot.transport.settings import Metric, TransportSettings

_ROWS_FOR_QUANTILES = 200  # in each category


class WarmStartState(NamedTuple):
    """The previous fit, from which a warm start resumes."""

    model: TransportMap
    networks: list[ICNNParameters]


class PreprocessedSample(NamedTuple):
    """One sample, paired: in the user's units, and in working coordinates."""

    sample: Sample
    working: MetricSpaceSample
    supports: list[Support]


@dataclass(frozen=True)
class MapTrainingResult:
    model: TransportMap  # with no column matched yet
    trained: PotentialTrainingResult
    pair: Pair
    source: PreprocessedSample
    target: PreprocessedSample
    metric: Metric
    proportions: GroupProportions | None

    @property
    def start(self) -> WarmStartState | None:
        networks = self.trained.networks or self.trained.latest
        return None if networks is None else WarmStartState(self.model, networks)


class Pairs(NamedTuple):
    """Two samples with one distribution of conditions, and the encoder of those."""

    pair: Pair
    encoder: Encoder
    proportions: GroupProportions | None = None


def mark_replicates(sample: Sample, layout: Layout, settings: TransportSettings) -> Sample:
    """Group the rows that count as one observation, unless the sample has groups already."""
    if sample.has_groups or sample.is_large:
        return sample
    values = rankdata(sample.values, axis=0) if settings.metric == "rank" else sample.values
    group = find_replicate_groups(sample.conditions[:, ~layout.categorical], values)
    return sample if group is None else sample._replace(group=group)


def hold_out_rows(
    samples: list[Sample], is_far: list[Array], layout: Layout, settings: TransportSettings
) -> list[Sample]:
    """Mark each sample's validation rows. Replicates stay together, and far rows in training."""
    fraction = settings.validation_fraction
    # One column has nothing to overfit, given enough rows: its own quantile map is the best.
    map_count = np.prod(layout.category_count, dtype=float)
    has_rows = map_count == 1 or 0 < _ROWS_FOR_QUANTILES * map_count <= len(samples[0].weight)
    if len(layout.movable) == 1 and has_rows:
        fraction = resolve_auto(fraction, 0.0)
    return [mark_validation_rows(item, fraction, never) for item, never in zip(samples, is_far)]


def pair_and_encode(source: Sample, target: Sample, missing: list[int], layout: Layout) -> Pairs:
    pair = pair_samples(source, target, missing, layout)
    return Pairs(pair, Encoder.from_sample(pair.source, pair.layout.category_count))


def learn_map(
    pairs: Pairs,
    source: PreprocessedSample,
    target: PreprocessedSample,
    settings: TransportSettings,
    start: WarmStartState | None,
) -> MapTrainingResult:
    """Learn ∇g between two samples in working coordinates. `settings.metric` is not "auto"."""
    assert settings.metric != "auto"
    pair, encoder, proportions = pairs
    if start is not None:
        encoder = encoder.copy_knot_counts(start.model.encoder, source.working.sample)
    elif not pair.layout.categorical.all():
        samples = [source.working.sample, target.working.sample]
        encoder = refine_knots(encoder, samples[: 1 if pair.target_is_condition_independent else 2])

    previous = None if start is None else start.model.gradient.coordinates
    samples = [source.working.training_sample, target.working.training_sample]
    encoded, coordinates = _fit_coordinates(samples, pair, encoder, previous)
    maps = source.working.maps, target.working.maps, target.working.maps
    affine = GradientMap(coordinates, make_affine_result(len(coordinates.std)).potential)
    model = TransportMap(encoder, affine, *maps, ColumnMaps.make_identity())
    with use_device(settings.training.device) as device:
        if len(coordinates.std) == 0 or settings.training.step_count_fraction == 0:
            trained = make_affine_result(len(coordinates.std))
        else:
            like = torch.empty(0, dtype=torch.float32, device=device)
            gain, size = source.working.imputation_gain, pair.size
            if source.sample.is_large or target.sample.is_large:
                latent = _stream_latent_samples(model, pair, like)
                size = min(size, *(len(side.all_rows.weight) for side in latent))
            else:
                latent = _split_latent_samples(samples, encoded, coordinates, pair, encoder, like)
            problem = LatentProblem(
                *latent,
                as_tensor(coordinates.std.numpy(), like),
                PotentialParametrization(as_tensor(coordinates.coordinate_scale.numpy(), like)),
                size * gain**0.5,
                gain,
            )
            networks = None if start is None else start.networks
            config = make_training_config(settings.training, problem, networks)
            rng = np.random.default_rng(settings.seed)
            trained = train_potential(problem, config, networks, rng)

    gradient = GradientMap(coordinates, trained.potential)
    if trained.networks is not None and encoder.category_count > 1:
        gradient = _match_category_means(gradient, encoder, source.working.sample)
    model = replace(model, gradient=gradient)
    return MapTrainingResult(model, trained, pair, source, target, settings.metric, proportions)


def _fit_coordinates(
    samples: list[Sample], pair: Pair, encoder: Encoder, previous: LatentTransform | None
) -> tuple[list[EncodedSample], LatentTransform]:
    is_independent = pair.pairing.source_is_broadcast, pair.target_is_condition_independent
    source, target = (
        EncodedSample.from_sample(sample, encoder, flag)
        for sample, flag in zip(samples, is_independent)
    )
    return [source, target], fit_latent_transform(source, target, encoder, previous)


def _split_latent_samples(
    samples: list[Sample],
    encoded: list[EncodedSample],
    coordinates: LatentTransform,
    pair: Pair,
    encoder: Encoder,
    like: torch.Tensor,
) -> tuple[Split[LatentSample], Split[LatentSample]]:
    """Return each sample's latent points: all of them, for training, and for validation.

    An affine map whose moments had seen the validation rows would beat a better network there. So
    training and validation use moments without those rows, with the same axes.
    """
    splits, results = [split_rows(sample) for sample in samples], []
    for item, side, rows in zip(encoded, (coordinates.source, coordinates.target), splits):
        points = _convert_to_latent(item.sample, item.encoded, side, like)
        results.append(Split(*map(points.take, rows[:3]), rows.validation_fraction))  # type: ignore
    if max(rows.validation_fraction for rows in splits) > MIN_REFIT_FRACTION:
        parts = [s.take(rows.training).normalize_weights() for s, rows in zip(samples, splits)]
        training, blind = _fit_coordinates(parts, pair, encoder, coordinates)
        for k, side in enumerate([blind.source, blind.target]):
            if blind.std.shape == coordinates.std.shape:
                held_out = samples[k].take(splits[k].validation)
                results[k] = results[k]._replace(
                    training=_convert_to_latent(*training[k][:2], side, like),
                    validation=_convert_to_latent(held_out, encoder.encode(held_out), side, like),
                )
    return results[0], results[1]


def _stream_latent_samples(
    model: TransportMap, pair: Pair, like: torch.Tensor
) -> tuple[Split[LatentSample], Split[LatentSample]]:
    """Return the latent points of a large pair, one dense chunk at a time."""

    def convert_sample(
        sample: Sample, maps: ColumnMaps, side: AffineTransform
    ) -> Split[LatentSample]:
        def convert_chunk(x: torch.Tensor, context: ConditionBatch) -> torch.Tensor:
            return side.to_latent(model.resolve_points(drawing, side, x, context), context)

        drawing, rows = replace(maps, tie_rule=ROW_ORDER), split_rows(sample)
        latent = model.apply_to_rows(convert_chunk, sample.values, sample.conditions, np.float32)
        features, _, cell = model.encoder.encode(sample)
        cells = torch.from_numpy(cell).to(like.device)
        points = LatentSample(
            as_tensor(latent, like), cells, as_tensor(features, like), sample.weight
        )
        return Split(*map(points.take, rows[:3]), rows.validation_fraction)  # type: ignore

    coordinates = model.gradient.coordinates
    return (
        convert_sample(pair.source.select_streamed_rows(), model.source, coordinates.source),
        convert_sample(pair.target.select_streamed_rows(), model.target, coordinates.target),
    )


def _match_category_means(gradient: GradientMap, encoder: Encoder, source: Sample) -> GradientMap:
    """Add a linear term to g in each category, which restores the affine map's mean output."""
    affine = gradient.drop_network()
    difference = TransportMap.from_gradient(encoder, gradient).apply_to_rows(
        lambda x, context: affine.forward(x, context) - gradient.forward(x, context),
        source.values,
        source.conditions,
    )
    category = encoder.find_categories(source.conditions)
    shape = encoder.category_count + 1, len(category)
    by_category = csr_array((source.weight, (category, np.arange(len(category)))), shape)
    mass = np.maximum(by_category.sum(1), 1e-100)
    # One row's difference says nothing of a mean, so the correction has the factor 1 − 1/rows.
    factor = (1 - by_category @ source.weight / mass**2) / mass
    shift = factor[:, None] * (by_category @ difference)
    side = gradient.coordinates.target
    assert side.correction is not None
    correction = side.correction._replace(shift=side.correction.shift + as_tensor(shift))
    return replace(
        gradient,
        coordinates=replace(gradient.coordinates, target=replace(side, correction=correction)),
    )


def _convert_to_latent(
    sample: Sample, encoded: EncodedConditions, side: AffineTransform, like: torch.Tensor
) -> LatentSample:
    features, category, cell = encoded
    row_count, feature_count = sample.values.shape
    latent = like.new_empty(row_count, side.basis.shape[1])
    for rows in iter_row_slices(
        row_count,
        feature_count * (1 if side.correction is None else side.correction.leading.shape[1])
        + features.shape[1],
    ):
        context = ConditionBatch(
            *map(as_tensor, (features[cell[rows]].T, category[cell[rows]], cell[rows]))
        )
        latent[rows] = side.to_latent(as_tensor(sample.values[rows].T), context).T.to(like.dtype)
    cells = torch.from_numpy(cell).to(like.device)
    return LatentSample(latent, cells, as_tensor(features, like), sample.weight)
