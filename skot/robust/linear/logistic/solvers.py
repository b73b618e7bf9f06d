"""From labels and limits to coefficients: find a start, then descend."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.special import expit, softmax

from skot._arrays import Array, compute_norm
from skot._validation import resolve_auto
from skot.robust.adversaries.logistic import LogisticAdversary
from skot.robust.adversaries.shifts import compute_max_gain
from skot.robust.limits import Limits, SolverOptions
from skot.robust.linear.design import Design
from skot.robust.linear.features import Features
from skot.robust.linear.gram_design import GramDesign
from skot.robust.linear.logistic import multiclass
from skot.robust.linear.logistic.unpenalized import fit_unpenalized_logistic
from skot.robust.linear.scalar.newton import ScalarInitialPoint, ScalarNewtonSolver
from skot.robust.linear.solution import Solution, StoppingCriterion
from skot.robust.linear.start import NullModel, find_start

_GAP_FLOOR = 1e-13  # of the null model's risk: separable classes have no relative gap to reach
_PLAIN_FLOOR = 1e-7  # the same with no adversary, where their risk falls to zero without end
_NO_LIMITS = Limits(0.0, 0.0)


@dataclass(frozen=True)
class LogisticSolver:
    """Starts and answers have a row for each logit, in the coordinates of the features."""

    features: Features
    y: Array
    class_count: int

    def solve(
        self,
        design: Design,
        limits: Limits,
        stopping: SolverOptions,
        start: Solution | None,
    ) -> Solution:
        if start is not None:
            start = replace(start, coef=np.array([design.from_features(row) for row in start.coef]))
        if limits.rho == 0 or design.movable_count == 0:
            limits = _NO_LIMITS
        if self.class_count == 2:
            result = self._solve_binary(design, limits, stopping, start)
            result = replace(result, coef=result.coef[None])
        else:
            result = self._solve_multiclass(design, limits, stopping, start)
        return replace(result, coef=np.array([design.to_features(row) for row in result.coef]))

    @cached_property
    def _sign(self) -> Array:
        return 1.0 - 2 * self.y

    @cached_property
    def _labels(self) -> Array:
        return 1.0 * (np.arange(self.class_count)[:, None] == self.y)

    @cached_property
    def _null(self) -> Solution:
        """The fit on the free columns alone, with only their coefficients."""
        features = self.features
        fractions = np.maximum(np.bincount(self.y, features.weight, self.class_count), 1e-20)
        free_count = features.columns.shape[1] - features.movable_count
        levels = np.log(fractions) - np.log(fractions).mean()
        coef = np.zeros((1 if self.class_count == 2 else self.class_count, free_count))
        if features.fit_intercept:
            coef[:, -1] = levels[1] - levels[0] if self.class_count == 2 else levels
        if free_count == features.fit_intercept:
            risk = -fractions @ np.log(fractions) if free_count else math.log(self.class_count)
            return Solution(coef, float(risk), 0.0, 0.0)

        design, criterion = (
            GramDesign(features.select_free_columns(), 0.0),
            StoppingCriterion(1e-12, 1e-10, 500),
        )
        if self.class_count == 2:
            result = fit_unpenalized_logistic(design, self._sign, coef[0], criterion)
        else:
            result = multiclass.AugmentedLagrangianSolver(
                design, self._labels, _NO_LIMITS, coef
            ).run(criterion)
        return Solution(np.atleast_2d(result.coef), result.risk, result.gap, 0.0)

    def _expand_null_model(self, design: Design) -> tuple[Solution, Array]:
        """Return the null model in this design's coordinates, with its logits."""
        k, null = design.movable_count, self._null
        coef = np.hstack([np.zeros((len(null.coef), k)), null.coef])
        return replace(null, coef=coef), null.coef @ design.Z[:, k:].T

    def _make_criterion(
        self, stopping: SolverOptions, limits: Limits, tol: float, max_iter: int
    ) -> StoppingCriterion:
        floor = (_GAP_FLOOR if limits.rho else _PLAIN_FLOOR) * self._null.risk
        return StoppingCriterion(
            resolve_auto(stopping.tol, tol), floor, resolve_auto(stopping.max_iter, max_iter)
        )

    def _solve_binary(
        self,
        design: Design,
        limits: Limits,
        stopping: SolverOptions,
        start: Solution | None,
    ) -> Solution:
        criterion = self._make_criterion(stopping, limits, design.defaults.binary_tol, 500)
        null, logits = self._expand_null_model(design)
        null, sign, k = replace(null, coef=null.coef[0]), self._sign, design.movable_count
        if limits.rho == 0:
            return fit_unpenalized_logistic(
                design, sign, null.coef if start is None else start.coef[0], criterion
            )

        if null.risk <= _PLAIN_FLOOR:
            return null
        weight, adversary = design.weight, LogisticAdversary(design.weight, limits)
        p = expit(sign * logits[0])
        descent, gain = -(weight * sign * p) @ design.Z, compute_max_gain(p, weight, limits)
        descent[k:] = 0
        warm = null.coef if start is None else start.coef[0]
        multiplier = start.multiplier if start and 0 < start.multiplier < np.inf else None

        def iter_guesses() -> Iterator[Array]:
            """Yield any warm start, and a step along a ridge fit to the null model's errors."""
            yield warm
            curvature = float(weight @ (p * (1 - p)))
            step = design.precondition(descent, curvature, limits.rho / 4 + gain * curvature)
            size = compute_norm(step[:k])
            if (slope := descent @ step - gain * size) > 0:
                spread = math.sqrt(weight @ (p * (1 - p) * (design.Z @ step) ** 2))
                yield null.coef + slope / (spread + math.sqrt(limits.rho) * size / 2) ** 2 * step

        def evaluate(coef: Array) -> tuple[ScalarNewtonSolver, float]:
            point = ScalarInitialPoint(coef, multiplier if coef is warm else None)
            solver = ScalarNewtonSolver(design, sign, adversary, point)
            return solver, solver.compute_risk()

        apex = NullModel(null.coef, null.risk, descent, lambda: gain, curvature=1 / 4)
        solver = find_start(design, limits.rho, apex, iter_guesses(), evaluate)
        return null if solver is None else solver.run(criterion, stopping.certify)

    def _solve_multiclass(
        self,
        design: Design,
        limits: Limits,
        stopping: SolverOptions,
        start: Solution | None,
    ) -> Solution:
        criterion = self._make_criterion(stopping, limits, design.defaults.multiclass_tol, 3000)
        (null, logits), k = self._expand_null_model(design), design.movable_count
        if start is not None and start.coef[:, :k].any():
            coef = start.coef - start.coef.mean(0)
        else:
            error = softmax(logits, axis=0) - self._labels
            negative_gradient = -(error * design.weight) @ design.Z
            negative_gradient[:, k:] = 0
            if _is_null_model_optimal(negative_gradient[:, :k], error, design.weight, limits):
                return null
            steps = [design.precondition(row, 1 / 2, limits.rho / 4) for row in negative_gradient]
            coef = null.coef + np.array(steps)
        result = multiclass.AugmentedLagrangianSolver(design, self._labels, limits, coef).run(
            criterion, stopping.certify
        )
        if result.risk < null.risk:
            return result
        return replace(result, coef=null.coef, risk=null.risk, multiplier=0.0)


def _is_null_model_optimal(
    negative_gradient: Array, error: Array, weight: Array, limits: Limits
) -> bool:
    """Whether the least-squares moves that cancel the null model's gradient keep the limits."""
    mixing = np.linalg.pinv(error * weight @ error.T, rcond=1e-10, hermitian=True) @ error
    squares = np.einsum("ki,ki->i", negative_gradient @ negative_gradient.T @ mixing, mixing)
    return bool(weight @ squares <= limits.rho and squares.max() <= limits.epsilon**2)
