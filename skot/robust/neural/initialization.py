"""The module that training starts from, and the scalings between which it works."""

from dataclasses import replace

import numpy as np
from torch import Tensor, nn

from skot._arrays import Array, compute_column_means, find_mostly_constant_columns
from skot._modules import attack_mode
from skot._training import as_tensor
from skot.robust.linear.features import compute_gram
from skot.robust.models import LinearModel, Model
from skot.robust.neural import modules
from skot.robust.neural.modules import DenseLayer, NetworkModel, Scaling
from skot.robust.neural.user_module import (
    build_user_module,
    find_output_range,
    is_frozen,
    resume_user_module,
    set_training_mode,
)
from skot.robust.problem import RobustProblem
from skot.robust.settings import AdversarialTrainingOptions

_MAX_WHITENED = 1000  # beyond this many features a linear model's columns are only scaled
_TRIAL_ROWS = 256

_MAX_PRETRAINED_LOSS = 0.9  # relative to the null model's
_BOUND_TOLERANCE = 0.5  # standard deviations by which noise may carry a target beyond a bound
_RANK_RTOL = 1e-10  # the variance of a direction that the standardised columns do not span
_MIN_ERROR = 1e-8  # of the target's standard deviation, for a start that fits exactly
_CONSTANT_UNIT = 1e-100  # so small that whatever a model adds to a constant output rounds away


def initialize_module(
    problem: RobustProblem,
    rho: float,
    training: AdversarialTrainingOptions,
    start: Model | None,
    rng: np.random.Generator,
) -> tuple[Scaling, nn.Module]:
    feature_count = problem.X.shape[1]
    noise = rho * problem.cost.compute_squared_unit_moves()
    scaling = _fit_scaling(problem, training, noise)
    if training.linear:
        assert start is None or isinstance(start, LinearModel)
        return _initialize_linear_module(problem, rho, scaling, noise, start)

    assert start is None or isinstance(start, NetworkModel)
    scaling = _replace_zero_unit(scaling) if start is None else start.scaling
    if training.module is not None:
        module = build_user_module(training.module, problem, select_trial_rows(problem, scaling))
        if start is None:
            scaling = _adapt_scaling(module, problem, scaling)
        else:
            module = resume_user_module(module, training.module, start)
        set_training_mode(module)
        return scaling, module
    widths = [feature_count, *training.hidden, problem.n_outputs]
    layers = modules.draw_random_layers(widths, rng) if start is None else start.layers
    return scaling, modules.MLP(layers)


def select_trial_rows(problem: RobustProblem, scaling: Scaling) -> Tensor:
    """Some of a module's inputs, from all over the sample."""
    rows = problem.X[:: -(-len(problem.X) // _TRIAL_ROWS)]
    return as_tensor((rows - scaling.center) / scaling.scale).float()


def _fit_scaling(
    problem: RobustProblem, training: AdversarialTrainingOptions, noise: Array
) -> Scaling:
    X, y, weight = problem.X, problem.y, problem.weight
    centered = problem.fit_intercept or not training.linear
    center = compute_column_means(X, weight) if centered else np.zeros(X.shape[1])
    variance = weight @ (X - center) ** 2
    if training.module is None:
        # A feature matters on the scale of its own variation, or of the adversary's if larger.
        squares = variance + noise
        if not training.linear:
            # Dividing a rare value by its column's tiny standard deviation makes a network steep.
            is_rare = find_mostly_constant_columns(X, weight)
            squares = np.where(is_rare, np.maximum(squares, np.ptp(X, axis=0) ** 2), squares)
        scale = np.sqrt(np.where(squares > 0, squares, 1))
    else:  # one scale for all, so that an image stays an image
        scale = np.ones_like(variance)
    if not training.linear:
        scale *= np.sqrt(np.mean(variance / scale**2) or 1)
    return Scaling(center, scale, *problem.loss.fit_target_scaling(y, weight, centered))


def _adapt_scaling(module: nn.Module, problem: RobustProblem, scaling: Scaling) -> Scaling:
    """Keep of `scaling` what does not change the meaning of the user's module."""
    zero, one = np.zeros(1), np.ones(1)
    identity = Scaling(0 * scaling.center, np.ones_like(scaling.scale), zero, one)
    if any(map(is_frozen, module.modules())) or _is_pretrained(module, problem, identity, scaling):
        return identity  # trained layers expect the user's own units
    if problem.loss.is_classification:
        return scaling

    # A bound that the targets satisfy must stay where it is.
    lower, upper = find_output_range(module, select_trial_rows(problem, scaling))
    y, tolerance = problem.y, _BOUND_TOLERANCE * scaling.unit
    is_valid = (y.min(0) >= lower - tolerance) & (y.max(0) <= upper + tolerance)
    has_lower, has_upper = np.isfinite(lower) & is_valid, np.isfinite(upper) & is_valid
    bound = np.where(has_lower, lower, np.where(has_upper, upper, 0.0))
    unit = np.where(has_lower & has_upper, 1.0, np.sqrt(problem.weight @ (y - bound) ** 2))
    is_bounded = has_lower | has_upper
    return _replace_zero_unit(
        replace(
            scaling,
            level=np.where(is_bounded, bound * (1 - unit), scaling.level),
            unit=np.where(is_bounded, unit, scaling.unit),
        )
    )


def _is_pretrained(
    module: nn.Module, problem: RobustProblem, identity: Scaling, scaling: Scaling
) -> bool:
    """Return whether the module, as it is, beats both the null model and its own rescaled form."""
    subsample = problem.take(np.arange(0, len(problem.X), -(-len(problem.X) // _TRIAL_ROWS)))
    weight, loss = subsample.weight / subsample.weight.sum(), problem.loss
    with attack_mode(module):
        unscaled, scaled = (
            weight
            @ loss.compute_values(
                NetworkModel([], module, item).compute_outputs(subsample.X), subsample.y
            )
            for item in (identity, scaling)
        )
    null = weight @ loss.compute_loss_caps(subsample.y, weight, problem.n_outputs)[0]
    return bool(unscaled < min(_MAX_PRETRAINED_LOSS * null, scaled))


def _replace_zero_unit(scaling: Scaling) -> Scaling:
    return replace(scaling, unit=np.where(scaling.unit > 0, scaling.unit, _CONSTANT_UNIT))


def _initialize_linear_module(
    problem: RobustProblem, rho: float, scaling: Scaling, noise: Array, start: LinearModel | None
) -> tuple[Scaling, nn.Module]:
    inputs = (problem.X - scaling.center) / scaling.scale
    feature_count, n_outputs = inputs.shape[1], problem.linear_output_count
    slopes, bias = np.zeros((feature_count, n_outputs)), np.zeros(n_outputs)
    if start is not None:
        slopes = start.coef.T * scaling.scale[:, None]
        bias = (start.compute_outputs(scaling.center) - scaling.level) * problem.fit_intercept
    if start is not None and problem.loss.is_quadratic:
        # Scale the steps by the initial risk, since the optimum is near the start.
        residual = problem.y - scaling.level - inputs @ slopes - bias
        s = np.linalg.norm(problem.cost.scale_gradient(start.coef), axis=1)
        error = np.sqrt(problem.weight @ residual**2) + np.sqrt(rho) * s
        scaling = replace(scaling, unit=np.maximum(error, _MIN_ERROR * scaling.unit))
    scaling = _replace_zero_unit(scaling)

    basis = np.ones(feature_count)
    if feature_count <= _MAX_WHITENED:
        moments = compute_gram(inputs, problem.weight) + np.diag(noise / scaling.scale**2)
        values, vectors = np.linalg.eigh(moments)
        basis = vectors * np.where(values > _RANK_RTOL, np.maximum(values, _RANK_RTOL) ** -0.5, 0)
    first = DenseLayer(slopes / scaling.unit, bias / scaling.unit)
    return scaling, modules.WhitenedLinear(first, basis, problem.fit_intercept)
