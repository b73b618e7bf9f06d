"""The call to CVXPY's cone solver, and a constraint that its programs share."""

import warnings

import cvxpy as cp

from skot._validation import resolve_auto
from skot.robust.limits import Limits, SolverOptions


def run_cone_solver(problem: cp.Problem, limits: Limits, stopping: SolverOptions) -> int:
    """Solve the problem in place, and return the number of iterations."""
    with warnings.catch_warnings():  # the caller's duality gap is a better measure of accuracy
        warnings.filterwarnings("ignore", "Solution may be inaccurate")
        try:
            problem.solve(
                solver=cp.CLARABEL,
                max_iter=resolve_auto(stopping.max_iter, 200),
                **dict.fromkeys(["tol_gap_abs", "tol_gap_rel", "tol_feas"], 1e-10),
            )
        except cp.SolverError as error:
            raise ValueError(
                f"solver='cvxpy' failed at rho={limits.rho:g} and epsilon={limits.epsilon:g}, "
                "which may be too small for the scale of X. solver='exact' finds the same optimum."
            ) from error
    if any(variable.value is None for variable in problem.variables()):
        raise ValueError(
            f"solver='cvxpy' ended with status {problem.status!r}, expected 'optimal'. Use "
            "solver='exact'."
        )
    return max(problem.solver_stats.num_iters, 1)


def build_rotated_cone(x: cp.Expression, a: cp.Expression, b: cp.Expression) -> cp.Constraint:
    """Return x_i² ≤ a_i·b_i with a_i, b_i ≥ 0, as one constraint for all rows."""
    return cp.SOC(a + b, cp.vstack([2 * x, a - b]), axis=0)
