"""One DRO fit: resolve the limits, then call the solver."""

from dataclasses import replace

import numpy as np
from scipy import sparse

from skot._arrays import to_dense
from skot._validation import Seed, draw_seed
from skot.robust.evaluation.worst_case import compute_worst_risk, has_exact_worst_case
from skot.robust.limits import Limits
from skot.robust.linear.solver import LinearSolver
from skot.robust.models import LinearModel, Model, RobustFitResult, SolverReport
from skot.robust.problem import RobustProblem
from skot.robust.settings import AdversarialTrainingOptions, RobustSettings, Solver
from skot.robust.tuning.rho import select_linear_rho, select_network_rho

# Beyond these the cone solver takes minutes, and gigabytes.
MAX_CVXPY_ROWS, MAX_CVXPY_ENTRIES = 50_000, 1_000_000
# The final attack takes hundreds of passes, so it gets fewer rows the wider they are.
_OBJECTIVE_ROW_RANGE, _OBJECTIVE_ENTRIES = (200, 1000), 100_000
_MAX_ATTACK_COUNT = 5000  # rows times outputs


def fit_model(
    problem: RobustProblem, settings: RobustSettings, start: Model | None, seed: Seed
) -> RobustFitResult:
    """Minimise the worst-case risk, from the model `start` if there is one."""
    if start is not None:
        _check_warm_start(start, problem, settings.training)
    if settings.solver != "exact":
        problem = _densify_problem(problem, settings.solver).merge_duplicates()
    linear = LinearSolver(problem)
    limits = Limits.resolve_epsilon(_resolve_rho(linear, settings), settings.epsilon)

    if settings.solver == "torch":
        return _train_with_torch(linear, limits, settings.training, start, draw_seed(seed))
    if settings.solver == "cvxpy":
        return linear.solve_conic(limits, settings.stopping)
    assert start is None or isinstance(start, LinearModel)
    return linear.solve(limits, settings.stopping, start)


def _resolve_rho(linear: LinearSolver, settings: RobustSettings) -> float:
    if not isinstance(settings.rho, str):
        return settings.rho
    if settings.training.transport_penalty is not None:  # rho then only sets the features' scales
        return linear.features.compute_typical_rho(linear.problem.sample_size)
    return (select_linear_rho if settings.training.linear else select_network_rho)(
        linear, settings.epsilon
    )


def _train_with_torch(
    linear: LinearSolver,
    limits: Limits,
    training: AdversarialTrainingOptions,
    start: Model | None,
    seed: int,
) -> RobustFitResult:
    from skot.robust.neural.perturbed_loss import compute_penalized_objective
    from skot.robust.neural.solver import train_network

    problem = linear.problem
    if training.linear and problem.loss.is_quadratic and start is None:
        start = linear.solve(Limits(limits.rho, 0.0)).model  # ridge is cheap, and near the optimum
    model, progress = train_network(problem, limits, training, start, seed)

    multiplier = training.transport_penalty
    if multiplier is not None:
        subsample, multiplier = _subsample_for_objective(problem), float(multiplier)
        objective, budget_used = compute_penalized_objective(
            model, subsample, multiplier, limits.epsilon
        )
        limits = Limits(budget_used, limits.epsilon)
    else:
        is_exact = has_exact_worst_case(model, problem)
        rows = problem if is_exact else _subsample_for_objective(problem)
        objective = compute_worst_risk(model, rows, limits)
    report = SolverReport(limits, objective, progress.n_iter, None, multiplier, progress.loss_curve)
    return RobustFitResult(model, report)


def _subsample_for_objective(problem: RobustProblem) -> RobustProblem:
    """Return the rows on which an attack measures the final objective."""
    from skot._training import draw_systematic_sample

    row_count = int(np.clip(_OBJECTIVE_ENTRIES // problem.X.shape[1], *_OBJECTIVE_ROW_RANGE))
    adversary_count = len(problem.loss.split_targets(problem.y))
    row_count = min(
        row_count, max(_MAX_ATTACK_COUNT // adversary_count, _OBJECTIVE_ROW_RANGE[0] // 2)
    )
    if len(problem.weight) <= row_count:
        return problem
    order = np.random.default_rng(0).permutation(len(problem.weight))
    index = order[draw_systematic_sample(problem.weight[order], row_count)]
    return replace(problem.take(index), weight=np.ones(row_count))


def _densify_problem(problem: RobustProblem, solver: Solver) -> RobustProblem:
    row_count, feature_count = problem.X.shape
    if solver == "cvxpy" and (
        row_count > MAX_CVXPY_ROWS or row_count * feature_count > MAX_CVXPY_ENTRIES
    ):
        raise ValueError(
            f"X of shape {problem.X.shape} is too large for solver='cvxpy', whose limit is "
            f"{MAX_CVXPY_ROWS:,} rows and {MAX_CVXPY_ENTRIES:,} entries. "
            "solver='exact' finds the same optimum at any size."
        )
    if solver == "torch" and sparse.issparse(problem.X):
        raise TypeError(
            f"solver='torch' needs dense X; got sparse X of shape {problem.X.shape}. "
            "Pass X.toarray(), or fit a linear model with solver='exact'."
        )
    return replace(problem, X=to_dense(problem.X))


def _check_warm_start(
    start: Model, problem: RobustProblem, training: AdversarialTrainingOptions
) -> None:
    output_count = problem.linear_output_count if training.linear else problem.n_outputs
    layer_sizes = [*training.hidden, output_count] if training.module is None else []
    expected = [problem.X.shape[1], *layer_sizes]
    if start.layer_sizes != expected:
        raise ValueError(
            "warm_start=True requires the input and layer sizes of the previous fit, "
            f"{start.layer_sizes}; "
            f"X, y, hidden_layer_sizes and module give {expected}. Set warm_start=False to refit."
        )
