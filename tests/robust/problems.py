"""Data for the DRO tests, and an oracle that shares no code with skot."""

import cvxpy as cp
import numpy as np
from scipy import sparse
from scipy.optimize import linprog

# (rho, epsilon): ridge, Jacobian regularisation, between, Wasserstein
REGIMES = [(0.2, 0.0), (0.2, 0.3), (0.2, 0.6), (0.2, np.inf)]
SOLVERS = ["exact", "cvxpy", "torch"]


def make_regression_data(row_count=25, feature_count=3, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(row_count, feature_count)) + rng.normal(size=feature_count)
    return X, X @ rng.normal(size=feature_count) + 2 + 0.7 * rng.normal(size=row_count)


def solve_dual_program(X, y, rho, epsilon, weight=None, M=None, model=None):
    """min of λ·rho + mean(epsilon·‖α_i‖ + sup over Δ of [(r_i − β·Δ)² − α_i·Δ − λ‖Δ‖²]).

    That the sup is at most q_i is a matrix inequality. With `model`, β is fixed to it.
    """
    row_count, feature_count = X.shape
    weight = np.full(row_count, 1 / row_count) if weight is None else weight / weight.sum()
    M = np.eye(feature_count) if M is None else M
    beta, intercept, lam = cp.Variable((feature_count, 1)), cp.Variable(), cp.Variable(nonneg=True)
    q, alpha = cp.Variable(row_count), cp.Variable((feature_count, row_count))
    constraints = (
        [] if model is None else [beta[:, 0] == model.coef_, intercept == model.intercept_]
    )
    for i in range(row_count):
        r, a = y[i] - X[i : i + 1] @ beta - intercept, alpha[:, i : i + 1] / 2
        q_i = cp.reshape(q[i], (1, 1), order="C")
        block = cp.bmat([[lam * M, a, -beta], [a.T, q_i, r], [-beta.T, r, np.ones((1, 1))]])
        constraints.append(block >> 0)
    objective = lam * rho + weight @ q
    if epsilon == np.inf:
        constraints.append(alpha == 0)
    else:
        dual_norms = cp.norm(np.linalg.inv(np.linalg.cholesky(M)) @ alpha, axis=0)
        objective += epsilon * weight @ dual_norms
    return cp.Problem(cp.Minimize(objective), constraints).solve(solver=cp.CLARABEL)


def make_hard_problem(seed):
    """X, y, weights, rho and epsilon, from every kind that has broken a solver."""
    rng = np.random.default_rng(seed)
    row_count, feature_count = [(30, 3), (200, 10), (20, 50), (5000, 8), (12, 11), (20_000, 5)][
        seed % 6
    ]
    X = rng.normal(size=(row_count, feature_count))
    X = [
        X,
        np.column_stack([X[:, :-2], X[:, 0], np.full(row_count, 3.0)]),
        X * np.logspace(-4, 4, feature_count),
        rng.standard_t(2, X.shape),
        np.round(X),
        X[np.arange(row_count) // 2],
        X[:, :1] + 1e-6 * X,
    ][rng.integers(7)]
    signal = X @ (rng.normal(size=feature_count) / (X.std(0) + (X.std(0) == 0)))
    noise = rng.normal(size=row_count)
    targets = [
        signal + noise,
        signal,
        np.round(signal),
        signal + rng.standard_cauchy(row_count),
        noise,
    ]
    weights = [
        np.ones(row_count),
        rng.integers(0, 4, row_count),
        10 ** rng.uniform(0, 6, row_count),
    ]
    rho = 10 ** rng.uniform(-6, 1)
    epsilon = np.sqrt(rho) * rng.choice([0.01, 0.5, 1, 1.001, 1.3, 3, np.inf])
    return X, targets[rng.integers(5)], weights[rng.integers(3)], rho, epsilon


def solve_move_program(compute_losses, rho, epsilon, moves=None):
    """Maximize over each row's distribution on a fine grid of moves, as a linear program."""
    moves = np.sinh(np.linspace(-4.5, 4.5, 901)) / 5 if moves is None else moves
    losses = compute_losses(moves)
    row_count, by_row = len(losses), sparse.eye(len(losses))
    means = sparse.kron(by_row, moves[None])
    limits = sparse.vstack([np.tile(moves**2 / row_count, (1, row_count)), means, -means])
    return -linprog(
        -losses.ravel() / row_count,
        limits,
        np.r_[rho, np.full(2 * row_count, min(epsilon, 99))],
        sparse.kron(by_row, np.ones((1, len(moves)))),
        np.ones(row_count),
    ).fun
