"""The configuration of a training run, with the defaults that follow from the size of the data.

More rows give more steps, larger batches, wider layers and less regularisation.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from skot._training import make_adam
from skot._validation import resolve_auto
from skot.transport.brenier.options import PotentialTrainingOptions
from skot.transport.brenier.parameters import Architecture, ICNNParameters
from skot.transport.brenier.problem import LatentProblem, LatentSample


class _SizeTier(NamedTuple):
    min_rows: int
    batch_size: int
    first_width: int
    last_width: int
    last_arity: int  # three arguments make the kinks where three clusters meet
    step_factor: float = 1.0  # on the step count, and on the conjugate's tolerance


_SIZES = [
    _SizeTier(0, 256, 16, 16, 2),
    _SizeTier(1000, 256, 48, 32, 2),
    _SizeTier(15_000, 512, 48, 32, 2),
    _SizeTier(100_000, 1024, 128, 32, 3),
]
_CUDA_SIZES = [*_SIZES, _SizeTier(500_000, 4096, 256, 128, 3, step_factor=0.65)]
_BATCH_ENTRIES, _MIN_BATCH = 2**16, 256  # wide batches are smaller, to keep a step's cost
_UNITS_PER_DIMENSION = 10  # at most, in the first layer
_FEW_DIMENSIONS = 8  # beyond these, a unit's freedom to overfit hardly grows
_MANY_DIMENSIONS = 32  # beyond these, a fit needs more steps, and few rows more input noise
_VERY_MANY_DIMENSIONS = 96  # beyond these, the last layer is better used on directions too

# Steps grow as a power of the rows, and more slowly once time matters more than the last digit.
_STEPS, _LONG_STEPS = ((8, 0.6), (72, 1 / 3)), ((8, 0.6), (170, 0.29))  # the lesser term counts
_MIN_STEPS, _MIN_STEPS_IN_ONE_DIMENSION = 100, 400
_RATE = 0.11
# A minimax step is several, and a conditional one more expensive. Both are steadier at a lower
# rate.
_REDUCED_STEP_FACTOR, _REDUCED_LEARNING_RATE = 0.7, 0.055

# Decay is a prior worth this many rows for each dimension. Biases need less of it than weights.
_PRIOR_ROWS, _OFFSET_FRACTION, _MAX_DECAY = 400, 0.25, 0.8
_MIN_WEIGHT_DECAY = 0.012  # below which many dimensions do not lower it further
_CONDITIONAL_DECAY_FACTOR = 0.5  # conditions must shape a unit before it lowers the loss
_MAX_KURTOSIS_RATIO = 2  # heavy tails divide the effective sample size by at most this
# The decay grows over this fraction of the steps, or it would remove units before they had found
# their directions.
DECAY_RAMP = 0.4

_NOISE_STD_RATIO = 1.2  # times √(dimensions/rows)
_JUMP_NOISE_STD_RATIO = 5.0  # over √rows
_MIN_NOISE_STD_RATIO, _MAX_NOISE_STD_RATIO, _MAX_WIDE_NOISE_STD_RATIO = 0.02, 0.15, 0.45
_TOLERANCE, _MAX_TOLERANCE = 0.017, 0.12  # the first multiplies √dimensions
_TOLERANCE_ROWS = 200_000, 20_000  # beyond which it falls: for the first step, and for the last


@dataclass(frozen=True)
class TrainingConfig:
    solver: Literal["semidual", "minimax"]
    architecture: Architecture
    n_steps: int
    default_steps: int
    batch_size: int
    learning_rate: float
    offset_decay: float  # on the units' biases and sharpness
    weight_decay: float  # the same for their input weights
    noise_std_ratio: float  # noise on both samples, as a fraction of their standard deviation
    tolerance: float  # root mean square residual of the conjugate's maximiser in the first step
    final_tolerance: float  # in the last, where a low learning rate makes accuracy cheap
    n_inner: int
    convexity_penalty: float
    verbose: bool

    @property
    def n_networks(self) -> int:
        return 2 if self.solver == "minimax" else 1

    def make_optimizer(
        self, parameters: ICNNParameters, decay_fraction: Tensor
    ) -> torch.optim.Optimizer:
        """Return AdamW, with a decay that a captured step reads from `decay_fraction`."""
        groups = parameters.groups
        optimizer = make_adam([*groups.input_weights, *groups.offsets, *groups.free])

        @torch.no_grad()
        def decay_weights(*_: object) -> None:
            rate = optimizer.defaults["lr"] * decay_fraction
            for tensors, decay in zip(groups, (self.weight_decay, self.offset_decay)):
                factor = 1 - decay * rate
                for tensor in tensors:
                    tensor.mul_(factor)

        optimizer.register_step_pre_hook(decay_weights)
        return optimizer


def make_training_config(
    training: PotentialTrainingOptions, problem: LatentProblem, start: list[ICNNParameters] | None
) -> TrainingConfig:
    row_count, feature_count = problem.size, len(problem.std)
    condition_count = problem.source.training.features.shape[1]
    is_minimax = training.solver == "minimax"
    is_cuda = problem.std.is_cuda
    size = [size for size in (_CUDA_SIZES if is_cuda else _SIZES) if row_count >= size.min_rows][-1]
    if feature_count > _FEW_DIMENSIONS:
        size = max(size, _SIZES[1])
    if feature_count > _VERY_MANY_DIMENSIONS:
        size = size._replace(last_width=max(size.last_width, size.first_width // 2), last_arity=1)

    widths = resolve_auto(
        training.widths,
        (
            min(size.first_width, max(size.last_width, _UNITS_PER_DIMENSION * feature_count)),
            size.last_width,
        ),
    )
    # Beyond the plane, a first layer is better used on directions than on pairs.
    arities = (2 if feature_count <= 2 else 1,) * (len(widths) - 1) + (size.last_arity,)
    architecture = Architecture(widths, arities, condition_count, is_minimax)
    if start is not None:
        architecture = _check_warm_architecture(start, architecture, training, feature_count)

    is_minimax_or_conditional = is_minimax or condition_count > 0
    # Optimisation limits the accuracy in many dimensions, under conditions, and in a full plane.
    is_slow = feature_count > _MANY_DIMENSIONS or (feature_count == 2 and size == _SIZES[-1])
    is_slow |= condition_count > 0 and feature_count > 1
    powers = _LONG_STEPS if is_slow and size.step_factor == 1 else _STEPS
    n_steps = min(factor * row_count**power for factor, power in powers) * (
        _REDUCED_STEP_FACTOR if is_minimax_or_conditional else 1
    )
    n_steps *= size.step_factor
    if feature_count == 1 and condition_count:  # the columns' curves leave little to learn
        n_steps /= 2
    n_steps = int(max(n_steps, _MIN_STEPS if feature_count > 1 else _MIN_STEPS_IN_ONE_DIMENSION))
    batch_size = size.batch_size
    while not is_cuda and batch_size * feature_count > _BATCH_ENTRIES and batch_size > _MIN_BATCH:
        batch_size //= 2
    decay = _choose_weight_decay(problem)
    # The conjugate's bias must stay below the sampling error, which falls with the rows.
    tolerances = [
        min(_TOLERANCE * feature_count**0.5, _MAX_TOLERANCE)
        * size.step_factor
        * float(np.clip(rows / row_count, 0.05, 1)) ** power
        for rows, power in zip(_TOLERANCE_ROWS, (0.4, 0.6))
    ]
    return TrainingConfig(
        training.solver,
        architecture,
        n_steps=math.ceil(training.step_count_fraction * resolve_auto(training.max_iter, n_steps)),
        default_steps=math.ceil(training.step_count_fraction * n_steps),
        batch_size=resolve_auto(training.batch_size, batch_size),
        learning_rate=resolve_auto(
            training.learning_rate, _REDUCED_LEARNING_RATE if is_minimax_or_conditional else _RATE
        ),
        offset_decay=_OFFSET_FRACTION * decay,
        # In many dimensions each weight is small, and the same decay would erase it.
        weight_decay=max(
            decay * min(1, 2 * _FEW_DIMENSIONS / feature_count) ** 1.5,
            min(decay, _MIN_WEIGHT_DECAY),
        ),
        noise_std_ratio=_choose_noise_std_ratio(row_count, feature_count),
        tolerance=tolerances[0],
        final_tolerance=tolerances[1],
        n_inner=training.n_inner,
        convexity_penalty=training.convexity_penalty,
        verbose=training.verbose,
    )


def _choose_weight_decay(problem: LatentProblem) -> float:
    tails = max(_compute_kurtosis_ratio(side.all_rows) for side in (problem.source, problem.target))
    row_count = problem.size / np.clip(tails, 1, _MAX_KURTOSIS_RATIO)
    freedom = np.clip(len(problem.std) - 1, 1, _FEW_DIMENSIONS)
    if problem.source.training.features.shape[1]:
        row_count /= _CONDITIONAL_DECAY_FACTOR
    return float(min(_PRIOR_ROWS * freedom / row_count / problem.imputation_gain, _MAX_DECAY))


def _choose_noise_std_ratio(row_count: float, feature_count: int) -> float:
    """None up to two dimensions, which the rows fill. Much only where they are very sparse."""
    noise_std_ratio = _NOISE_STD_RATIO * math.sqrt(max(feature_count - 3, 0) / row_count)
    if feature_count > 2:  # few rows misplace a jump, and a smoothed one is nearer to the truth
        noise_std_ratio = max(noise_std_ratio, _JUMP_NOISE_STD_RATIO / math.sqrt(row_count))
    wide_noise_std_ratio = (
        2 / 3 * _NOISE_STD_RATIO * math.sqrt(max(feature_count - _MANY_DIMENSIONS, 0) / row_count)
    )
    ratio = max(
        min(noise_std_ratio, _MAX_NOISE_STD_RATIO),
        min(wide_noise_std_ratio, _MAX_WIDE_NOISE_STD_RATIO),
    )
    return ratio if ratio > _MIN_NOISE_STD_RATIO else 0.0  # less would only cost time


def _check_warm_architecture(
    start: list[ICNNParameters],
    requested: Architecture,
    training: PotentialTrainingOptions,
    feature_count: int,
) -> Architecture:
    """The earlier networks' shape, whatever "auto" would now choose."""
    previous = start[0].architecture
    if previous.raw != requested.raw:
        raise ValueError(
            "warm_start=True requires the solver of the previous fit; solver changed to "
            f"{training.solver!r}."
        )
    same_inputs = (
        len(start[0].linear_coef) == feature_count
        and previous.condition_count == requested.condition_count
    )
    if not same_inputs or training.widths not in ("auto", previous.widths):
        raise ValueError(
            "warm_start=True requires the previous fit's hidden_layer_sizes, dimension and "
            "encoded conditions, "
            f"{previous.widths, len(start[0].linear_coef), previous.condition_count}; got "
            f"{training.widths, feature_count, requested.condition_count}. Set warm_start=False "
            "to refit."
        )
    return previous


def _compute_kurtosis_ratio(points: LatentSample) -> float:
    """The kurtosis of the points' lengths, as a multiple of the normal's with their variances."""
    latent, *_, weight = points.select_moment_rows()
    squares = latent.cpu().double().square().numpy()
    variance = weight @ squares
    normal = variance.sum() ** 2 + 2 * variance @ variance
    return weight @ squares.sum(1) ** 2 / normal if normal > 0 else 1.0
