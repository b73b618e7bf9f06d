"""From a problem to a linear model: choose how to hold X, then solve for each output."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
from scipy import sparse

from skot._arrays import Array
from skot.robust.limits import Limits, SolverOptions
from skot.robust.linear.features import Features
from skot.robust.linear.gram_design import GramDesign
from skot.robust.linear.logistic.solvers import LogisticSolver
from skot.robust.linear.matrix_free_design import MatrixFreeDesign
from skot.robust.linear.scalar.quantile import QuantileSolver
from skot.robust.linear.solution import Solution
from skot.robust.linear.squared.solvers import GramSolver, MatrixFreeSolver
from skot.robust.losses import PinballLoss
from skot.robust.models import LinearModel, RobustFitResult, SolverReport
from skot.robust.problem import RobustProblem

# The largest Gram matrix that is worth forming, by its side: 512 MB when dense. Products with
# sparse X are so cheap that they win much sooner, and sooner still if each step needs a new one.
MAX_GRAM_DENSE, MAX_GRAM_SPARSE, _MAX_HESSIAN_SPARSE = 8000, 1500, 200
_MAX_BLOCK_ENTRIES = 2**22  # in the preconditioner of several classes, which has a block for each
# A classifier of many rows starts from the fit to a few of them, which costs less than one step.
_PILOT_ROWS_PER_COLUMN, _MIN_PILOT_ROWS, _PILOT_FRACTION = 200, 5000, 1 / 8
_DEFAULT_STOPPING = SolverOptions()


class LinearSolver:
    """Solves one problem under any limits, on one factorisation of X."""

    def __init__(self, problem: RobustProblem) -> None:
        self.problem = problem
        self._design: GramDesign | None = None

    @cached_property
    def features(self) -> Features:
        problem = self.problem
        return Features(problem.X, problem.weight, problem.cost, problem.fit_intercept)

    @cached_property
    def has_gram(self) -> bool:
        """Whether a side of X is short enough for a Gram matrix."""
        row_count, feature_count = self.features.columns.shape
        free_count = feature_count - self.features.movable_count
        if free_count > MAX_GRAM_DENSE:
            raise ValueError(
                f"cost_matrix pins {free_count} features, and the limit is {MAX_GRAM_DENSE}. "
                "Give them a large finite weight instead."
            )
        side, loss = min(row_count + free_count, feature_count), self.problem.loss
        if sparse.issparse(self.features.columns):
            return side <= (_MAX_HESSIAN_SPARSE if loss.is_classification else MAX_GRAM_SPARSE)
        if loss.is_classification and self.problem.n_outputs > 2:
            return self.problem.n_outputs * side**2 <= _MAX_BLOCK_ENTRIES
        return side <= MAX_GRAM_DENSE

    def get_design(self, rho: float) -> GramDesign:
        """A basis of X that is well conditioned under this rho, and any larger one."""
        if self._design is None or not self._design.is_well_conditioned(rho):
            self._design = GramDesign(self.features, rho)
        return self._design

    @cached_property
    def matrix_free_design(self) -> MatrixFreeDesign:
        return MatrixFreeDesign(self.features)

    @cached_property
    def targets(self) -> list[tuple[Array, float]]:
        """Each output of a regression less its offset, and that offset."""
        return [self.features.center_target(y) for y in self.problem.y.T]

    @cached_property
    def _logistic(self) -> LogisticSolver:
        return LogisticSolver(self.features, self.problem.y, self.problem.n_outputs)

    def solve(
        self,
        limits: Limits,
        stopping: SolverOptions = _DEFAULT_STOPPING,
        start: LinearModel | None = None,
    ) -> RobustFitResult:
        """Minimise the worst-case risk to a certified gap."""
        if self.problem.loss.is_classification:
            return self._solve_classification(limits, stopping, start)
        solver: GramSolver | MatrixFreeSolver | QuantileSolver
        if isinstance(loss := self.problem.loss, PinballLoss):
            design = self.get_design(limits.rho) if self.has_gram else self.matrix_free_design
            solver = QuantileSolver(design, stopping, loss)
        elif self.has_gram:
            solver = GramSolver(self.get_design(limits.rho), stopping)
        else:
            solver = MatrixFreeSolver(self.matrix_free_design, stopping)
        solutions = []
        for k, (y, offset) in enumerate(self.targets):
            coef = None
            if start is not None:
                coef = self.features.from_user(start.coef[k], start.intercept[k], offset)
            solutions.append(solver.solve(y, limits, coef))
        return self._make_regression_result(solutions, limits)

    def _solve_classification(
        self, limits: Limits, stopping: SolverOptions, start: LinearModel | None
    ) -> RobustFitResult:
        features, guess, multiplier = self.features, None, None
        if start is None and (pilot := self._fit_pilot(limits)) is not None:
            assert isinstance(pilot.model, LinearModel)
            start, multiplier = pilot.model, pilot.report.multiplier
        if start is not None:
            rows = [features.from_user(*pair, 0.0) for pair in zip(start.coef, start.intercept)]
            guess = Solution(np.array(rows), np.nan, np.nan, multiplier or np.nan)

        design = self.get_design(limits.rho) if self.has_gram else self.matrix_free_design
        result = self._logistic.solve(design, limits, stopping, guess)
        coef, intercept = map(np.array, zip(*(features.to_user(row, 0.0) for row in result.coef)))
        return RobustFitResult(LinearModel(coef, intercept), _average_reports([result], limits))

    def _fit_pilot(self, limits: Limits) -> RobustFitResult | None:
        problem = self.problem
        row_count, feature_count = problem.X.shape
        requested_count = max(_PILOT_ROWS_PER_COLUMN * feature_count, _MIN_PILOT_ROWS)
        if requested_count > _PILOT_FRACTION * row_count:
            return None
        # Each class gives as many rows, so that a rare one is seen.
        counts = np.bincount(problem.y, minlength=problem.n_outputs)
        chance = np.minimum(1, requested_count / problem.n_outputs / np.maximum(counts, 1))[
            problem.y
        ]
        rows = np.flatnonzero(np.random.default_rng(0).random(row_count) < chance)
        subsample = replace(problem.take(rows), weight=problem.weight[rows] / chance[rows])
        return LinearSolver(subsample).solve(limits, SolverOptions(1e-4, 30, certify=False))

    def solve_conic(self, limits: Limits, stopping: SolverOptions) -> RobustFitResult:
        """Solve a regression's strong dual with CVXPY."""
        from skot.robust.linear.squared import conic

        design = self.get_design(limits.rho)
        solve = conic.solve_cone_program
        if isinstance(loss := self.problem.loss, PinballLoss):
            from skot.robust.linear.scalar.conic import solve_quantile_program

            solve = partial(solve_quantile_program, loss=loss)
        solutions = [solve(design, y, limits, stopping) for y, _ in self.targets]
        return self._make_regression_result(solutions, limits)

    def solve_path(self, grid: Sequence[Limits], stopping: SolverOptions) -> list[RobustFitResult]:
        """Solve at each point of a grid, starting from the same rho's next smaller epsilon."""
        fits: dict[Limits, RobustFitResult] = {}
        latest: dict[float, LinearModel] = {}
        first = None  # of the last rho, which starts the next
        for limits in sorted(set(grid)):
            model, _ = fits[limits] = self.solve(limits, stopping, latest.get(limits.rho, first))
            assert isinstance(model, LinearModel)
            if limits.rho not in latest and self.problem.loss.is_classification:
                first = model
            latest[limits.rho] = model
        return [fits[limits] for limits in grid]

    def _make_regression_result(self, solutions: list[Solution], limits: Limits) -> RobustFitResult:
        pairs = [
            self.features.to_user(solution.coef, offset)
            for solution, (_, offset) in zip(solutions, self.targets)
        ]
        coef, intercept = map(np.array, zip(*pairs))
        return RobustFitResult(LinearModel(coef, intercept), _average_reports(solutions, limits))


def _average_reports(solutions: list[Solution], limits: Limits) -> SolverReport:
    count = len(solutions)
    return SolverReport(
        limits,
        objective=float(sum(solution.risk for solution in solutions) / count),
        n_iter=max(solution.n_iter for solution in solutions),
        dual_gap=float(sum(solution.gap for solution in solutions) / count),
        multiplier=float(sum(solution.multiplier for solution in solutions) / count),
        converged=all(solution.converged for solution in solutions),
    )
