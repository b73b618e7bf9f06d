"""From two samples to ∇g: clean and pair them, change coordinates twice, and train."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from scipy.sparse import csr_array
from scipy.stats import rankdata

from skot._arrays import Array, Split, iter_row_slices
from skot._device import use_device
from skot._table.duplicates import canonicalize_sample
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
    PotentialTrainingResult,
    make_affine_result,
    train_potential,
)
from skot.transport.columns.column_maps import ColumnMaps
from skot.transport.columns.marginal import Support, estimate_supports
from skot.transport.columns.metric import MetricSpaceSample
from skot.transport.columns.outliers import FilteredSample
from skot.transport.conditions.effects import refine_knots
from skot.transport.conditions.encoder import Encoder
from skot.transport.conditions.moments import EncodedSample, fit_latent_transform
from skot.transport.conditions.pairing import Pair, pair_samples
from skot.transport.conditions.proportions import (
    GroupProportions,
    cluster_sample,
    fit_group_proportions,
)
from skot.transport.context import ConditionBatch
from skot.transport.inputs import TargetSample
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


class TransportTarget(Protocol):
    """The steps of `learn_map` that depend on the kind of target."""

    def is_rank_invariant(self, settings: TransportSettings) -> bool:
        """Return whether the fit must not change under increasing maps of the columns."""

    def clean_samples(
        self, samples: list[Sample], layout: Layout, settings: TransportSettings
    ) -> list[FilteredSample]:
        """Return the source and the target without their outliers."""

    def get_sample(self, source: Sample, layout: Layout, by_rank: bool) -> TargetSample:
        """Return the target's rows in canonical order."""

    def choose_metric(self, source: Sample, supports: list[Support]) -> Metric:
        """Return the metric that "auto" stands for."""

    def compute_column_std(self, source: Sample, target: Sample) -> Array:
        """Return the unit of each column under the standardized metric."""

    def get_cluster_count(self, settings: TransportSettings) -> int | None:
        """Return the number of k-means groups whose proportions are free."""

    def convert_to_metric_space(
        self,
        pair: Pair,
        supports: list[list[Support]],
        encoder: Encoder,
        metric: Metric,
        std: Array,
    ) -> tuple[MetricSpaceSample, MetricSpaceSample]:
        """Return both samples in the coordinates of the metric."""


def learn_map(
    source: Sample,
    target_kind: TransportTarget,
    layout: Layout,
    settings: TransportSettings,
    start: WarmStartState | None,
) -> MapTrainingResult:
    # 1. Clean the samples, and see what their columns hold.
    by_rank = target_kind.is_rank_invariant(settings)
    source = canonicalize_sample(source, by_rank)
    target = target_kind.get_sample(source, layout, by_rank)
    samples = _mark_validation_rows(
        target_kind.clean_samples([source, target.sample], layout, settings), layout, settings
    )
    label_columns = layout.label_columns, layout.label_columns if layout.has_target_labels else []
    columns = [estimate_supports(*arguments) for arguments in zip(samples, label_columns)]
    metric = settings.metric
    if metric == "auto":
        metric = target_kind.choose_metric(samples[0], columns[0])

    # 2. Give them one distribution of conditions, and free the target's proportions.
    std = np.ones(len(layout.movable))
    if metric != "euclidean":
        std = target_kind.compute_column_std(*samples)
    groups, centers = target.groups, None
    if (cluster_count := target_kind.get_cluster_count(settings)) is not None:
        samples[1], centers = cluster_sample(
            samples[1], cluster_count, std, settings.seed, samples[0]
        )
        groups = list(range(len(centers)))
    paired, proportions = pair_samples(samples[0], samples[1], target.missing, layout), None
    encoder = Encoder.from_sample(paired.source, paired.layout.category_count)
    if groups is not None:
        paired, by_category = fit_group_proportions(paired, encoder, len(groups), std)
        proportions = GroupProportions(groups, by_category, centers, std)

    # 3. Go to the metric's working coordinates.
    source_part, target_part = target_kind.convert_to_metric_space(
        paired, columns, encoder, metric, std
    )
    if start is not None:
        encoder = encoder.copy_knot_counts(start.model.encoder, source_part.sample)
    elif not paired.layout.categorical.all():
        samples = [source_part.sample, target_part.sample]
        encoder = refine_knots(
            encoder, samples[: 1 if paired.target_is_condition_independent else 2]
        )

    # 4. Go to the latent transform's latent coordinates, and train.
    encoded_sample = (
        EncodedSample.from_sample(
            source_part.training_sample, encoder, paired.pairing.source_is_broadcast
        ),
        EncodedSample.from_sample(
            target_part.training_sample, encoder, paired.target_is_condition_independent
        ),
    )
    coordinates = fit_latent_transform(
        *encoded_sample, encoder, None if start is None else start.model.gradient.coordinates
    )
    gain = source_part.imputation_gain
    trained = _train_in_latent_space(
        coordinates, encoded_sample, paired.size, gain, settings, start
    )
    gradient = GradientMap(coordinates, trained.potential)
    if trained.networks is not None and encoder.category_count > 1:
        gradient = _match_category_means(gradient, encoder, source_part.sample)
    model = TransportMap(
        encoder,
        gradient,
        source_part.maps,
        target_part.maps,
        target_part.maps,
        ColumnMaps.make_identity(),
    )
    return MapTrainingResult(
        model,
        trained,
        paired,
        PreprocessedSample(paired.source, source_part, columns[0]),
        PreprocessedSample(paired.target, target_part, columns[1]),
        metric,
        proportions,
    )


def _mark_validation_rows(
    cleaned: list[FilteredSample], layout: Layout, settings: TransportSettings
) -> list[Sample]:
    fraction = settings.validation_fraction
    # One column has nothing to overfit, given enough rows: its own quantile map is the best.
    n_maps = np.prod(layout.category_count, dtype=float)
    has_rows = n_maps == 1 or 0 < _ROWS_FOR_QUANTILES * n_maps <= len(cleaned[0].sample.weight)
    if len(layout.movable) == 1 and has_rows:
        fraction = resolve_auto(fraction, 0.0)
    samples = []
    for sample, is_far, _ in cleaned:
        values = rankdata(sample.values, axis=0) if settings.metric == "rank" else sample.values
        group = find_replicate_groups(sample.conditions[:, ~layout.categorical], values)
        samples.append(
            mark_validation_rows(
                sample if group is None else sample._replace(group=group), fraction, is_far
            )
        )
    return samples


def _train_in_latent_space(
    coordinates: LatentTransform,
    samples: tuple[EncodedSample, EncodedSample],
    size: float,
    imputation_gain: float,
    settings: TransportSettings,
    start: WarmStartState | None,
) -> PotentialTrainingResult:
    training = settings.training
    with use_device(training.device) as device:
        if len(coordinates.std) == 0 or training.step_count_fraction == 0:
            return make_affine_result(len(coordinates.std))
        like = torch.empty(0, dtype=torch.float32, device=device)
        source, target = (
            _convert_to_latent(encoded_sample, side, like)
            for encoded_sample, side in zip(samples, (coordinates.source, coordinates.target))
        )
        std, coordinate_scale = (
            as_tensor(tensor.numpy(), like)
            for tensor in (coordinates.std, coordinates.coordinate_scale)
        )
        problem = LatentProblem(
            source,
            target,
            std,
            PotentialParametrization(coordinate_scale),
            size * imputation_gain**0.5,
            imputation_gain,
        )
        networks = None if start is None else start.networks
        config = make_training_config(training, problem, networks)
        return train_potential(problem, config, networks, np.random.default_rng(settings.seed))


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
    encoded_sample: EncodedSample, side: AffineTransform, like: torch.Tensor
) -> Split[LatentSample]:
    sample, (features, category, cell), _ = encoded_sample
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

    points = LatentSample(
        latent, torch.from_numpy(cell).to(like.device), as_tensor(features, like), sample.weight
    )
    all_rows, training, validation, fraction = split_rows(sample)
    return Split(points.take(all_rows), points.take(training), points.take(validation), fraction)
