"""Newton's method on the coefficients, with the multiplier solved for at each point.

The risk is jointly convex in the coefficients and λ, but its valley follows λ ∝ s². So the
multiplier is predicted as β = λ/s², along which that valley is straight. Where the risk has a kink
it is smoothed, and the method of multipliers (Hestenes and Powell's) moves the smoothing's prox
center.
"""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from skot._arrays import TINY_NORM, Array, compute_norm
from skot.robust.adversaries.scalar import Curvature, ScalarAdversary, ScalarBestResponse
from skot.robust.linear import line_search
from skot.robust.linear.design import Design, LinearMap
from skot.robust.linear.factorization import compute_scaled_pseudo_inverse
from skot.robust.linear.features import compute_gram
from skot.robust.linear.newton_system import Hessian
from skot.robust.linear.scalar.bound import DualCandidate, compute_lower_bound
from skot.robust.linear.solution import Solution, StoppingCriterion

_SMOOTHING_CUT = 0.4
# Above θ = 1 the prox center stays at zero, which widens the interval, and θ falls faster.
_CONTINUATION_CUT = 0.05
_INITIAL_DAMPING, _MIN_DAMPING, _DAMPING_CUT = 0.01, 1e-9, 0.1  # of Levenberg and Marquardt
_LOOSEST_BUDGET, _TIGHTEST_BUDGET = 0.05, 1e-10  # relative tolerances on the budget used
_LOOSEST_SOLVE, _TIGHTEST_SOLVE = 0.2, 0.01  # relative residuals of an inexact Newton step
_NEGLIGIBLE = 1e-9  # a decrement this far below the gap tolerance is rounding
_MAX_STALLS = 4
# The norm bends sharply near small coefficients, so the decrement is trusted only for such a step.
_SMALL_STEP = 0.1
_MIN_CHECKED_SLOPE, _ARMIJO_C1 = 0.01, 0.05  # of the first slope; the latter is Armijo's constant


class ScalarInitialPoint(NamedTuple):
    coef: Array
    multiplier: float | None = None  # λ, if a nearby problem has shown it


class _NewtonStep(NamedTuple):
    coef: Array
    log_beta: float
    decrement: float  # twice the decrease that the quadratic model predicts
    curvature: Curvature


class ScalarNewtonSolver:
    """Minimizes the worst case of ℓ(z), for z = offset + sign·(Z·coef)."""

    def __init__(
        self,
        design: Design,
        sign: Array | float,
        adversary: ScalarAdversary,
        start: ScalarInitialPoint,
        offset: Array | float = 0.0,
    ) -> None:
        self.design, self.sign, self.offset = design, sign, offset
        self.preconditioner: LinearMap | None = None
        self.damping = _INITIAL_DAMPING
        self.adversary, self.exact = adversary, replace(adversary, smoothing=0.0, prox_center=0.0)
        self.coef, self.budget_tolerance = start.coef, _LOOSEST_BUDGET
        z, s = offset + sign * (design.Z @ start.coef), self._compute_coef_norm(start.coef)
        beta = (
            start.multiplier / s**2 if start.multiplier else self.exact.estimate_initial_beta(z, s)
        )
        self.response = adversary.compute_best_response(z, s, beta)
        if not self._start_smoothing():
            self.response = adversary.solve_multiplier(self.response, self.budget_tolerance)

    def run(self, criterion: StoppingCriterion, certify: bool = True) -> Solution:
        """Without `certify`, stop once the decrement is small: enough for a start or a score."""
        lower, stall_count, last_decrement, is_stalled = 0.0, 0, np.inf, False
        risk = self.exact.compute_value(self.response)
        for n_iter in range(1, criterion.max_iter + 1):
            self._start_smoothing()
            step = self._compute_newton_step(last_decrement / risk)
            last_decrement = step.decrement
            self.budget_tolerance = self._choose_budget_tolerance(step)
            bias = self.response.multiplier * self.adversary.compute_prox_penalty(
                self.response.shift
            )

            # The risk and its bound cost more than a step, so wait until they may meet.
            if step.decrement + bias <= criterion.compute_gap_tolerance(risk) * (
                2 if certify else 1
            ):
                risk = self.compute_risk()
                if not certify and (self._is_step_small(step) or is_stalled):
                    return self._make_solution(risk, step.decrement + bias, n_iter, True)
                lower = max(
                    lower,
                    self._compute_lower_bound(step, risk, criterion.compute_gap_tolerance(risk)),
                )
                stall_count += (
                    step.decrement + bias <= _NEGLIGIBLE * criterion.compute_gap_tolerance(risk)
                    and self._is_step_small(step)
                )
                if (
                    risk - lower <= criterion.compute_gap_tolerance(risk)
                    or stall_count > _MAX_STALLS
                ):
                    return self._make_solution(
                        risk,
                        risk - lower,
                        n_iter,
                        risk - lower <= criterion.compute_gap_tolerance(risk),
                    )
            elif n_iter % 4 == 0:
                risk = self.adversary.compute_value(self.response)

            previous = self.coef
            self._take_step(step)
            # A line search makes no progress once its slopes are rounding.
            is_stalled = compute_norm(self.coef - previous) <= 1e-12 * self.response.s
            if step.decrement <= bias:
                # Less smoothing moves the prox center faster, but leaves fewer rows in the Hessian.
                smoothing = self.adversary.smoothing
                cut = _CONTINUATION_CUT if smoothing > 1 else _SMOOTHING_CUT
                self._update_prox_center(max(cut * smoothing, self.design.defaults.min_smoothing))

        risk = self.compute_risk()
        lower = max(
            lower,
            self._compute_lower_bound(
                self._compute_newton_step(1.0), risk, criterion.compute_gap_tolerance(risk)
            ),
        )
        return self._make_solution(
            risk,
            risk - lower,
            criterion.max_iter,
            risk - lower <= criterion.compute_gap_tolerance(risk),
        )

    def _choose_budget_tolerance(self, step: _NewtonStep) -> float:
        """A wrong multiplier must cost less than the step gains.

        A relative excess e of the budget used costs λ·rho·e²/elasticity, and at most λ·rho·e.
        """
        response, rho = self.response, self.exact.limits.rho
        if self.exact.is_hard_margin(response):
            return np.inf
        gain = abs(step.decrement) / (response.multiplier * rho)
        elasticity = min(response.beta * step.curvature.bb / (response.s**2 * rho), 1)
        tolerance = max(gain, math.sqrt(gain * elasticity)) / 4
        return min(max(tolerance, _TIGHTEST_BUDGET), _LOOSEST_BUDGET)

    def _make_solution(self, risk: float, gap: float, n_iter: int, converged: bool) -> Solution:
        return Solution(
            self.coef, risk, max(gap, 0.0), self.response.multiplier, n_iter, bool(converged)
        )

    def _compute_coef_norm(self, coef: Array) -> float:
        return max(compute_norm(coef[: self.design.movable_count]), TINY_NORM)

    def _is_step_small(self, step: _NewtonStep) -> bool:
        return self._compute_coef_norm(step.coef) <= _SMALL_STEP * self.response.s

    def _compute_response(self, z: Array, s: float, beta: float) -> ScalarBestResponse:
        return self.adversary.solve_multiplier(
            self.adversary.compute_best_response(z, s, beta), self.budget_tolerance
        )

    def _start_smoothing(self) -> bool:
        """Smooth the risk once it has a kink. Returns whether this call did."""
        if is_due := self.adversary.smoothing == 0 and self.exact.has_kink(self.response):
            self._update_prox_center(self.exact.choose_smoothing(self.response, len(self.coef)))
        return is_due

    def _update_prox_center(self, smoothing: float) -> None:
        response = self.response
        # The proximal term counts in the budget, so no multiplier suits a center beyond it.
        excess = math.sqrt(self.exact.weight @ response.shift**2 / self.exact.limits.rho)
        center = response.shift / (excess if excess > 1 + _LOOSEST_BUDGET else 1)
        self.adversary = replace(
            self.exact, smoothing=smoothing, prox_center=center if smoothing <= 1 else 0.0
        )
        self.response = self._compute_response(response.z, response.s, response.beta)

    def compute_risk(self) -> float:
        """The Lagrangian without smoothing, which is at least the worst case."""
        response = self.response
        if self.adversary.smoothing:
            response = self.exact.compute_best_response(response.z, response.s, response.beta)
        return self.exact.compute_value(response)

    def _compute_slopes(self, response: ScalarBestResponse) -> tuple[float, float]:
        """The smoothed risk's derivatives in s and in β."""
        budget_slack = self.exact.limits.rho - response.budget_used
        return self.adversary.compute_gain(
            response
        ) + 2 * response.beta * response.s * budget_slack, response.s**2 * budget_slack

    def _compute_newton_step(self, progress: float) -> _NewtonStep:
        Z, weight, k = self.design.Z, self.design.weight, self.design.movable_count
        response, curvature = self.response, self.adversary.compute_curvature(self.response)
        s, beta = response.s, response.beta
        by_row = np.array([response.p, curvature.zs, curvature.zb])
        by_row *= weight * self.sign
        with_p, with_s, with_beta = by_row @ Z

        in_s, in_beta = self._compute_slopes(response)
        s_gradient = np.zeros_like(self.coef)
        s_gradient[:k] = self.coef[:k] / s
        gradient = with_p + in_s * s_gradient

        # Budget that is left over is a ridge penalty, and keeps β's step within a factor of e.
        ridge = 2 * beta * max(in_beta, 0) / s**2
        shrinkage = self.adversary.compute_gain(response) / s + ridge
        bb = curvature.bb + abs(in_beta) / beta + 1e-14 * self.exact.limits.rho * s**2 / beta
        mixed = with_beta + curvature.sb * s_gradient

        # Eliminate β's step from the system.
        radial = curvature.ss + ridge - shrinkage
        mixing = np.array([[radial, 1, 0], [1, 0, 0], [0, 0, -1 / bb]])
        hessian = Hessian(
            curvature.zz + self.damping * self.exact.compute_damping_curvature(response),
            shrinkage,
            np.array([s_gradient, with_s, mixed]),
            mixing,
        )
        accuracy = min(max(abs(progress) ** 0.25, _TIGHTEST_SOLVE), _LOOSEST_SOLVE)
        step, self.preconditioner = self.design.solve_newton_system(
            hessian, mixed * (in_beta / bb) - gradient, accuracy, self.preconditioner
        )
        beta_step = -(in_beta + mixed @ step) / bb
        decrement = -float(gradient @ step + in_beta * beta_step)
        return _NewtonStep(step, beta_step / beta, decrement, curvature)

    def _take_step(self, step: _NewtonStep) -> None:
        weight, k, start = self.design.weight, self.design.movable_count, self.response
        change = self.sign * (self.design.Z @ step.coef)
        weighted = weight * change

        def evaluate_trial(length: float) -> tuple[tuple[Array, ScalarBestResponse], float]:
            coef = self.coef + length * step.coef
            beta = start.beta * math.exp(min(max(length * step.log_beta, -3), 3))
            response = self._compute_response(
                start.z + length * change, self._compute_coef_norm(coef), beta
            )
            in_s, in_beta = self._compute_slopes(response)
            slope = weighted @ response.p + in_s * (coef[:k] @ step.coef[:k]) / response.s
            slope += in_beta * response.beta * step.log_beta
            # Past a kink, a small positive slope can cancel the whole decrease.
            if _MIN_CHECKED_SLOPE * step.decrement < slope < step.decrement:
                before = self.adversary.compute_value(start)
                if (
                    self.adversary.compute_value(response)
                    > before * (1 + 1e-12) - _ARMIJO_C1 * length * step.decrement
                ):
                    slope = step.decrement
            return (coef, response), float(slope)

        (self.coef, self.response), length = line_search.search_step_length(
            evaluate_trial, -step.decrement
        )
        self.damping *= _DAMPING_CUT if length == 1 else min(1 / length, 1 / _DAMPING_CUT**2)
        self.damping = min(max(self.damping, _MIN_DAMPING), 1)

    def _compute_lower_bound(self, step: _NewtonStep, risk: float, gap_tolerance: float) -> float:
        Z, weight, k = self.design.Z, self.design.weight, self.design.movable_count
        response, curvature, signed = self.response, step.curvature, weight * self.sign
        adversary_gain = response.s * self.adversary.compute_gain(response)
        if adversary_gain <= 0.9 * gap_tolerance and self._is_step_small(
            step
        ):  # lost in the gradient's rounding
            return risk - abs(step.decrement) - adversary_gain

        # The slopes that the Newton step predicts, and their change if coef is scaled up.
        s_step = self.coef[:k] @ step.coef[:k] / response.s
        predicted = response.p + curvature.zz * self.sign * (Z @ step.coef) + curvature.zs * s_step
        predicted += curvature.zb * (response.beta * step.log_beta)
        lower, upper = self.exact.slope_range
        scaled = curvature.zz * (response.z - self.offset) + curvature.zs * response.s
        lines = np.array([np.clip(predicted, lower, upper), scaled])

        # Project the free columns out, changing each p in proportion to its distance from its
        # bounds.
        if k < Z.shape[1]:
            free, slack = Z[:, k:], (lines[0] - lower) * (upper - lines[0])
            inverse = compute_scaled_pseudo_inverse(compute_gram(free, weight * slack))
            lines -= (free @ (inverse @ ((lines * signed) @ free).T)).T * (slack * self.sign)
        correlations = (lines * signed) @ Z
        # The projection is incomplete if too few slopes are strictly within their range.
        residual = np.abs(correlations[0, k:]) @ np.abs(self.coef[k:])
        if lines[0].min() < lower or lines[0].max() > upper or residual > gap_tolerance:
            return 0.0
        current, along = map(
            DualCandidate, lines, self.design.discard_rounding(correlations, 1.0)[:, :k]
        )
        edge = self.exact.solve_edge(response.beta * math.exp(min(max(step.log_beta, -1), 1)))
        margin = gap_tolerance / (4 * response.s)
        return compute_lower_bound(self.exact, edge, self.offset, current, along, margin)
