"""rho from cross-validation along a warm-started path, where no leave-one-out formula applies."""

import math
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from skot._arrays import Array
from skot.robust.limits import Limits, SolverOptions
from skot.robust.linear.solver import LinearSolver
from skot.robust.models import LinearModel, RobustFitResult
from skot.robust.problem import RobustProblem
from skot.robust.tuning.folds import FOLD_COUNT, Fold, RhoSelection, ValidationUnits
from skot.robust.tuning.shift_cost import SHIFT_FRACTION
from skot.robust.tuning.spectrum import compute_spectrum, list_log_candidates

_MIN_VALIDATION_ROW_COUNT = 2000  # after which further folds hardly change the choice
_MIN_ROWS_PER_CLASS = 100  # among them, outside the largest class
_COARSE_OPTIONS = SolverOptions(tol=3e-4, max_iter=200, certify=False)
_MIN_GAIN = 2e-4  # of the null model's loss: a smaller gain does not justify a smaller rho


class _Losses(NamedTuple):
    criterion: float  # the validation loss, plus any penalty for a shift
    validation: float
    training: float


class _FoldEvaluator:
    """The fits of one fold. Its losses are scaled by its share of the validation weight."""

    def __init__(self, problem: RobustProblem, fold: Fold, weight: Array, caps: Array) -> None:
        training, self.validation = fold.split(problem)
        self.solver, self.caps = LinearSolver(training), caps[fold.test]
        self.weight = fold.split(replace(problem, weight=weight, X=problem.X[:, :0]))[1].weight
        self.fits: dict[float, RobustFitResult] = {}

    def compute_losses(self, limits: Limits) -> Array:
        larger = [rho for rho in self.fits if rho > limits.rho]
        start = self.fits[min(larger)].model if larger else None
        assert start is None or isinstance(start, LinearModel)
        model, _ = self.fits[limits.rho] = self.solver.solve(limits, _COARSE_OPTIONS, start)
        assert isinstance(model, LinearModel)
        problem, loss = self.solver.problem, self.validation.loss
        losses = loss.compute_values(model.compute_outputs(self.validation.X), self.validation.y)
        validation, penalty = self.weight @ np.minimum(losses, self.caps), 0.0
        if (shift_cost := problem.cost.shift_cost) is not None:
            squares = shift_cost.compute_shift_penalty(problem.cost.scale_gradient(model.coef))
            penalty = SHIFT_FRACTION * loss.compute_shift_loss(squares.mean())
        training = self.solver.features.weight @ loss.compute_values(
            model.compute_outputs(problem.X), problem.y
        )
        return np.array(
            [validation + self.weight.sum() * penalty, validation, self.weight.sum() * training]
        )


def select_rho_by_cross_validation(
    solver: LinearSolver, epsilon: float | Literal["auto"]
) -> RhoSelection:
    problem, features = solver.problem, solver.features
    variances = compute_spectrum(features).variances if solver.has_gram else features.variances
    units = ValidationUnits.from_problem(problem)
    weight = units.compute_validation_weights(features.weight)
    null, caps = problem.loss.compute_loss_caps(problem.y, weight, problem.n_outputs)
    null_loss = float(weight @ null)
    folds = [
        _FoldEvaluator(problem, fold, weight, caps)
        for fold in units.make_folds(_count_folds(units))
    ]
    if not (folds and len(variances) and null_loss):
        return RhoSelection(features.compute_typical_rho(problem.sample_size), 0.0)
    total_weight, losses = sum(fold.weight.sum() for fold in folds), dict[float, _Losses]()

    def evaluate_at(decade: float) -> float:
        if decade not in losses:
            limits = Limits.resolve_epsilon(10**decade, epsilon)
            losses[decade] = _Losses(
                *np.sum([fold.compute_losses(limits) for fold in folds], 0) / total_weight
            )
        return losses[decade].criterion

    # 1. Descend by decades through the spectrum, down to where rho no longer affects any axis.
    sample_size = units.unit_count.sum()
    decades = list_log_candidates(variances, 0, np.log10(sample_size) + 4, 1).tolist()
    best = decades[0]
    for decade in decades:
        if evaluate_at(decade) < evaluate_at(best) - _MIN_GAIN * null_loss:
            best = decade
        # A plateau or a rise is no reason to stop, since a smaller axis may hold the signal. But
        # optimism grows as rho falls, so stop once even a zero training loss could not win.
        optimism = losses[decade].criterion - losses[decade].training
        is_unpenalized = 10**decade < variances.min() / sample_size
        if best - decade >= 1 and (optimism > losses[best].criterion or is_unpenalized):
            break

    # 2. Halve the spacing around the best, and take the vertex of a parabola.
    best = min((best, best + 0.5, best - 0.5), key=evaluate_at)
    near = sorted(losses, key=lambda decade: abs(decade - best))[:3]
    curvature, slope, _ = np.polyfit(np.subtract(near, best), list(map(evaluate_at, near)), 2)
    is_curved = curvature > _MIN_GAIN * evaluate_at(best)
    offset = np.clip(-slope / (2 * curvature), -0.25, 0.25) if is_curved else 0
    # Rounding keeps the coarse fits' own errors out of the answer.
    rho = float(10 ** (best + np.round(8 * offset) / 8))
    return RhoSelection(rho, 1 - losses[best].validation / null_loss)


def _count_folds(units: ValidationUnits) -> int:
    counts = np.bincount(units.stratum, units.unit_count)
    minority_count = counts.sum() - counts.max() or counts.sum()
    # Overfitting grows with the number of classes, so fewer rows suffice to measure it.
    row_count = _MIN_VALIDATION_ROW_COUNT / math.sqrt(max(len(counts) - 1, 1))
    fraction = max(row_count / counts.sum(), _MIN_ROWS_PER_CLASS / minority_count)
    return min(FOLD_COUNT, math.ceil(FOLD_COUNT * fraction))
