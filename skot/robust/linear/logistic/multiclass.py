"""More than two classes: minimise a convex upper bound on the worst case.

The log-loss's curvature in x is at most D²/4, where D is the largest distance between two
classes' coefficients. So at a Lagrange multiplier λ ≥ D²/8 noise gains nothing, and the strong
dual is

    λ·rho + mean of [ max over ‖Δ‖ ≤ epsilon of loss(x + Δ) − λ‖Δ‖² ].

The constraint on λ is one inequality for each pair of classes. The method of multipliers
(Hestenes and Powell's) handles those, with L-BFGS inside. Classes are the rows of every array.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy.linalg import block_diag
from scipy.special import entr

from skot._arrays import Array, to_dense
from skot.robust.limits import Limits
from skot.robust.linear import line_search
from skot.robust.linear.design import Design
from skot.robust.linear.factorization import compute_scaled_pseudo_inverse
from skot.robust.linear.features import compute_gram
from skot.robust.linear.lbfgs import LBFGSMemory
from skot.robust.linear.solution import Solution, StoppingCriterion

# The penalty parameter is this·rho/λ, divided by a power of the class count: the more pairs
# share the budget, the smaller each one's multiplier.
_PENALTY_PARAMETER, _PENALTY_EXPONENT = 2.0, 0.75
_MAX_RESPONSES = 100
_RESPONSE_ACCURACY = 0.01  # as a fraction of the step that moved the rows
_MAX_MULTIPLIERS = 80
_MULTIPLIER_FLOOR_RTOL = 1e-7  # of the risk: what the floor on the multiplier may add to it
_FIRST_REFRESH, _REFRESH_GROWTH = 4, 3  # the iterations at which the preconditioner is rebuilt
_SMALL_STEP = 0.03  # of the slopes; as for two classes
_CHECK_EVERY = 4  # iterations, since a bound costs about as much as one
_NEGLIGIBLE = 1e-8  # a decrement this far below the gap tolerance is rounding
_EXTRA_BUDGETS = np.logspace(-14, 0, 43)  # tried in the bound, in units of the risk over λ


class MulticlassIterate(NamedTuple):
    """Coefficients, with the adversary's best response: row i moves by reach_i·coefᵀ·error_i."""

    coef: Array
    logits: Array
    error: Array  # the probabilities after the move, less the labels
    reach: Array
    multiplier: float  # λ
    budget_used: float
    pairs: Array  # the multiplier of each pair of classes, twice over in a symmetric matrix
    loss: float  # after the move
    min_multiplier: float  # D²/8


@dataclass(frozen=True)
class Lagrangian:
    weight: Array
    label_index: Array  # of each row's label, in a flattened array of shape (classes, rows)
    limits: Limits
    movable_count: int
    prox_center: Array  # the pairs' multipliers so far
    penalty_parameter: float
    multiplier_floor: float = 0.0  # rounds off the cone's apex at zero slopes

    def evaluate_iterate(
        self, coef: Array, logits: Array, near: MulticlassIterate | None, accuracy: float
    ) -> MulticlassIterate:
        """Find the moves as a fixed point: each follows the gradient at the perturbed row."""
        rho, epsilon = self.limits
        slopes = coef[:, : self.movable_count]
        products = slopes @ slopes.T
        lengths = products.diagonal()
        needed = np.maximum(lengths[:, None] + lengths - 2 * products, 0) / 8

        multiplier = max(float(needed.max()), 1e-200) if near is None else near.multiplier
        if rho == 0 or epsilon == 0:
            error, loss = self.compute_errors(logits)
            multiplier, pairs = self._solve_multiplier(needed, np.zeros(0), multiplier)
            return MulticlassIterate(
                coef, logits, error, np.zeros(1), multiplier, 0.0, pairs, loss, needed.max()
            )

        error = self.compute_errors(logits)[0] if near is None else near.error
        for _ in range(_MAX_RESPONSES):
            is_narrow = 2 * slopes.shape[1] < len(slopes)
            logit_direction = slopes @ (slopes.T @ error) if is_narrow else products @ error
            gradient_norm = np.sqrt(
                np.maximum(np.einsum("ki,ki->i", logit_direction, error), 1e-300)
            )
            multiplier, pairs = self._solve_multiplier(needed, gradient_norm, multiplier)
            reach = np.minimum(1 / (2 * multiplier), epsilon / gradient_norm)
            logit_direction *= reach
            logit_direction += logits
            previous, (error, loss) = error, self.compute_errors(logit_direction)
            change = np.subtract(error, previous, out=logit_direction)
            if self.weight @ np.einsum("ki,ki->i", change, change) <= accuracy**2:
                break
        budget_used = float(self.weight @ (reach * gradient_norm) ** 2)
        return MulticlassIterate(
            coef, logits, error, reach, multiplier, budget_used, pairs, loss, needed.max()
        )

    def compute_errors(self, logits: Array) -> tuple[Array, float]:
        p = logits - logits.max(0)
        label_logits = p.take(self.label_index)
        total = np.exp(p, out=p).sum(0)
        p *= 1 / total
        p.ravel()[self.label_index] -= 1
        return p, float(self.weight @ (np.log(total) - label_logits))

    def _solve_multiplier(
        self, needed: Array, gradient_norm: Array, multiplier: float
    ) -> tuple[float, Array]:
        """The λ at which the moves and the pairs' multipliers together use up rho.

        Newton's method goes from the given multiplier, within a bracket.
        """
        rho, epsilon = self.limits
        if rho == 0:
            return float(needed.max()), np.zeros_like(needed)
        shifted_constraints = self.prox_center + self.penalty_parameter * needed
        np.fill_diagonal(shifted_constraints, -np.inf)

        low, high, multiplier = 0.0, np.inf, max(multiplier, self.multiplier_floor)
        weight = self.weight[: len(gradient_norm)]
        weighted_square = weight * gradient_norm**2 / 4
        for _ in range(_MAX_MULTIPLIERS):
            pairs = np.maximum(shifted_constraints - self.penalty_parameter * multiplier, 0)
            budget_used, fall = (
                pairs.sum() / 2,
                self.penalty_parameter * np.count_nonzero(pairs) / 2,
            )
            if len(gradient_norm):
                is_capped = gradient_norm > 2 * multiplier * epsilon
                free = weighted_square @ ~is_capped / multiplier**2
                budget_used += free + (epsilon**2 * (weight @ is_capped) if epsilon < np.inf else 0)
                fall += 2 * free / multiplier
            low, high = (multiplier, high) if budget_used > rho else (low, multiplier)
            if abs(budget_used - rho) <= 1e-10 * rho or max(low, self.multiplier_floor) > high * (
                1 - 1e-14
            ):
                break
            multiplier += (budget_used - rho) / fall if fall else np.inf
            if not low < multiplier < high:
                multiplier = 2 * low if high == np.inf else (low + high) / 2
            multiplier = max(multiplier, self.multiplier_floor)
        return float(multiplier), pairs

    def compute_penalty_gradient(self, point: MulticlassIterate) -> Array:
        """Return the adversary's part of the gradient in the movable coefficients."""
        slopes, error = point.coef[:, : self.movable_count], point.error
        from_moves = np.linalg.multi_dot([error * (self.weight * point.reach), error.T, slopes])
        return from_moves + _compute_laplacian(point.pairs) @ slopes / 4

    def compute_risk(self, point: MulticlassIterate) -> float:
        """The bound itself, if the point's moves are the best at a feasible multiplier."""
        return point.loss + max(point.multiplier, point.min_multiplier) * (
            self.limits.rho - point.budget_used
        )


def _compute_laplacian(pairs: Array) -> Array:
    return np.diag(pairs.sum(0)) - pairs


def _project_out_free_columns(error: Array, p: Array, free: Array, weight: Array) -> Array:
    """The errors that a Newton step on the free coefficients predicts: orthogonal to them."""
    if free.size == 0:
        return error
    by_class = (p.T[:, :, None] * free[:, None]).reshape(len(free), -1)
    hessian = block_diag(*(compute_gram(free, weight * row) for row in p)) - compute_gram(
        by_class, weight
    )
    step = compute_scaled_pseudo_inverse(hessian) @ ((error * weight) @ free).ravel()
    change = step.reshape(len(p), -1) @ free.T
    return error - p * (change - (p * change).sum(0))


class AugmentedLagrangianSolver:
    def __init__(self, design: Design, labels: Array, limits: Limits, start: Array) -> None:
        self.design, class_count = design, len(labels)
        self.labels, row_count = labels, labels.shape[1]
        label_index = labels.argmax(0) * row_count + np.arange(row_count)
        prox_center = np.zeros((class_count, class_count))
        self.lagrangian = Lagrangian(
            design.weight, label_index, limits, design.movable_count, prox_center, 1.0
        )
        slopes = start[:, : design.movable_count]
        logits = self._compute_logits(start)
        self._update_penalty_parameter(
            float(np.vdot(slopes, slopes)) / class_count / 4,
            self.lagrangian.compute_errors(logits)[1],
        )
        self.point = self.lagrangian.evaluate_iterate(start, logits, None, 1e-3)

    def _compute_logits(self, coef: Array) -> Array:
        return np.ascontiguousarray(coef @ self.design.Z.T)

    def _update_penalty_parameter(self, multiplier: float, risk: float) -> None:
        rho = self.lagrangian.limits.rho
        floor = _MULTIPLIER_FLOOR_RTOL * risk / rho if rho else 0.0
        penalty_parameter = (
            _PENALTY_PARAMETER
            / len(self.labels) ** _PENALTY_EXPONENT
            * rho
            / max(multiplier, floor, 1e-200)
        )
        self.lagrangian = replace(
            self.lagrangian, penalty_parameter=penalty_parameter, multiplier_floor=floor
        )

    def run(self, criterion: StoppingCriterion, certify: bool = True) -> Solution:
        """Without `certify`, stop once the steps are small: enough for a start or a score."""
        history = LBFGSMemory(self.design.defaults.lbfgs_memory)
        k = self.design.movable_count
        gradient, next_refresh, lower = self._compute_gradient(self.point), 0, 0.0
        for n_iter in range(criterion.max_iter):
            if n_iter == next_refresh:
                precondition = self._make_preconditioner()
                next_refresh = max(_FIRST_REFRESH, _REFRESH_GROWTH * n_iter)
            step = -history.solve(gradient.ravel(), precondition).reshape(gradient.shape)
            decrement, point = -float(np.vdot(gradient, step)), self.point

            # What moving the prox center will change, and what the constraint still costs.
            moved = ((point.pairs - self.lagrangian.prox_center) ** 2).sum()
            bias = moved / (2 * self.lagrangian.penalty_parameter) if moved else 0.0
            risk = self.lagrangian.compute_risk(point)
            gap_tolerance = criterion.compute_gap_tolerance(risk)
            is_small = np.linalg.norm(step[:, :k]) <= _SMALL_STEP * np.linalg.norm(
                point.coef[:, :k]
            )
            is_trusted = is_small or self.lagrangian.limits.rho == 0 or decrement <= 1e-15 * risk
            is_due = is_trusted and (n_iter % _CHECK_EVERY == 0 or not certify)
            if decrement + bias <= gap_tolerance and is_due:
                lower = (
                    max(lower, self._compute_lower_bound(risk))
                    if certify
                    else risk - decrement - bias
                )
                if risk - lower <= gap_tolerance or decrement + bias <= _NEGLIGIBLE * gap_tolerance:
                    return self._make_solution(lower, n_iter + 1, True)

            if decrement < bias:
                self.lagrangian = replace(self.lagrangian, prox_center=point.pairs)
                self._update_penalty_parameter(max(point.multiplier, point.min_multiplier), risk)
                self.point = self.lagrangian.evaluate_iterate(
                    point.coef, point.logits, point, _RESPONSE_ACCURACY * bias**0.5
                )
                gradient = self._compute_gradient(self.point)
                continue
            length = self._take_step(step, decrement)
            previous, gradient = gradient, self._compute_gradient(self.point)
            history.add(length * step.ravel(), (gradient - previous).ravel())
        risk = self.lagrangian.compute_risk(self.point)
        lower = max(lower, self._compute_lower_bound(risk))
        return self._make_solution(
            lower, criterion.max_iter, risk - lower <= criterion.compute_gap_tolerance(risk)
        )

    def _make_solution(self, lower: float, n_iter: int, converged: bool) -> Solution:
        """Measure the bound anew, with the constraint held exactly."""
        point, lagrangian = self.point, self.lagrangian
        if lagrangian.limits.rho > 0:
            exact_lagrangian = replace(
                lagrangian,
                prox_center=0 * point.pairs,
                penalty_parameter=1e9 * lagrangian.penalty_parameter,
            )
            point = exact_lagrangian.evaluate_iterate(point.coef, point.logits, point, 1e-7)
        risk, multiplier = (
            lagrangian.compute_risk(point),
            max(point.multiplier, point.min_multiplier),
        )
        return Solution(
            point.coef, risk, max(risk - lower, 0.0), multiplier, n_iter, bool(converged)
        )

    def _compute_gradient(self, point: MulticlassIterate) -> Array:
        k = self.design.movable_count
        gradient = np.ascontiguousarray((point.error * self.design.weight) @ self.design.Z)
        gradient[:, :k] += self.lagrangian.compute_penalty_gradient(point)
        return gradient

    def _take_step(self, step: Array, decrement: float) -> float:
        start, lagrangian, k = self.point, self.lagrangian, self.design.movable_count
        change = self._compute_logits(step)
        weighted, accuracy = (
            change * self.design.weight,
            _RESPONSE_ACCURACY * abs(decrement) ** 0.5,
        )

        def evaluate_trial(length: float) -> tuple[MulticlassIterate, float]:
            point = lagrangian.evaluate_iterate(
                start.coef + length * step, start.logits + length * change, start, accuracy
            )
            from_slopes = np.vdot(lagrangian.compute_penalty_gradient(point), step[:, :k])
            return point, float(np.vdot(point.error, weighted) + from_slopes)

        self.point, length = line_search.search_step_length(evaluate_trial, -decrement)
        return length

    def _make_preconditioner(self) -> Callable[[Array], Array]:
        """Each class's own block of the Hessian. Its steps keep the classes' sum at zero."""
        design, point = self.design, self.point
        p = point.error + self.labels
        curvatures = p * (1 - p)
        curvatures += 0.01 * (curvatures @ design.weight)[:, None] + 1e-300
        reach = self.design.weight * point.reach
        shrinkage = point.error**2 @ reach + point.pairs.sum(0) / 4
        shrinkage += 0.1 * shrinkage.mean()
        # Each active pair's constraint is curved along the difference of its two classes.
        slopes = point.coef[:, : design.movable_count]
        factor = np.sqrt(self.lagrangian.penalty_parameter) / 4
        constraints = (
            factor * (row - slopes[pairs > 0]) for row, pairs in zip(slopes, point.pairs)
        )
        solve = design.make_block_preconditioner(curvatures, shrinkage, constraints)

        def precondition(gradient: Array) -> Array:
            steps = solve(gradient.reshape(len(p), -1))
            return (steps - steps.mean(0)).ravel()

        return precondition

    def _compute_lower_bound(self, risk: float) -> float:
        """Fix the probabilities and the moves. What remains is a quadratic in the coefficients.

        Its curvature comes from the pairs' multipliers, and may be singular. So a little extra
        budget is spread over all pairs, and charged at twice the present multiplier: the bound
        holds among the models whose multiplier is no higher than that.
        """
        point, k = self.point, self.design.movable_count
        Z, weight, error = self.design.Z, self.design.weight, point.error
        orthogonal = _project_out_free_columns(
            error, error + self.labels, to_dense(Z[:, k:]), weight
        )
        p = orthogonal + self.labels
        if p.min() < -1e-15:
            return 0.0
        entropy = weight @ entr(np.maximum(p, 0)).sum(0)

        moves = orthogonal * (weight * point.reach) @ error.T
        products = self.design.discard_rounding((orthogonal * weight) @ Z, 1.0)
        linear_coef = products[:, :k] + moves @ point.coef[:, :k]
        class_count, multiplier = len(error), max(point.multiplier, point.min_multiplier, 1e-200)
        values, vectors = np.linalg.eigh(_compute_laplacian(point.pairs))
        squares = ((vectors.T @ linear_coef) ** 2).sum(1)
        extra = _EXTRA_BUDGETS * risk / multiplier
        curvature = np.maximum(values, 0) + extra[:, None] * 2 / (class_count - 1)
        return float(entropy - (2 * (squares / curvature).sum(1) + 2 * multiplier * extra).min())
