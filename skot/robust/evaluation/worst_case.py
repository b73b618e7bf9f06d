"""The worst case of any of skot's models, by the method that suits it."""

from typing import NamedTuple, TypeGuard

import numpy as np

from skot._arrays import Array, compute_norm, to_dense
from skot.robust.evaluation.black_box import BlackBoxModel, BlackBoxObjective
from skot.robust.evaluation.directional_attack import AttackObjective, run_directional_attack
from skot.robust.evaluation.objectives import HeadAttackObjective, SoftmaxHead
from skot.robust.limits import Limits
from skot.robust.models import LinearModel, Model
from skot.robust.problem import RobustProblem


class Distribution(NamedTuple):
    X: Array
    row: Array
    probability: Array  # given the row


def compute_worst_risk(model: Model, problem: RobustProblem, limits: Limits) -> float:
    """Return the worst-case risk, averaged over the adversaries of several outputs."""
    weight = problem.weight / problem.weight.sum()
    if has_exact_worst_case(model, problem):
        outputs, coef = model.compute_outputs(problem.X), problem.cost.scale_gradient(model.coef)
        risks = [
            problem.loss.compute_worst_risk(output, y, compute_norm(row), weight, limits)
            for output, row, (_, y) in zip(outputs.T, coef, problem.loss.split_targets(problem.y))
        ]
    else:
        objectives = _make_objectives(model, problem)
        risks = [run_directional_attack(item, weight, limits).risk for item in objectives]
    return float(np.mean(risks))


def compute_worst_distribution(
    model: Model, problem: RobustProblem, limits: Limits
) -> Distribution:
    """Return the distribution that attains the worst-case risk of a single adversary."""
    X, weight = to_dense(problem.X), problem.weight / problem.weight.sum()
    if not has_exact_worst_case(model, problem):
        (objective,) = _make_objectives(model, problem)
        result = run_directional_attack(objective, weight, limits, keep_directions=True)
        assert result.directions is not None
        moves = result.distance[:, None] * result.directions[result.line, result.row]
        points = X[result.row] + objective.compute_displacements(moves)
        return Distribution(points, result.row, result.probability)

    coef = problem.cost.scale_gradient(model.coef[0])
    coef_norm = compute_norm(coef)
    _, moves, probabilities = problem.loss.compute_worst_case(
        model.compute_outputs(X)[:, 0], problem.y.ravel(), coef_norm, weight, limits
    )
    points = moves[..., None] * problem.cost.compute_displacements(coef / (coef_norm or 1.0))
    points += X
    rows = np.tile(np.arange(len(X)), 2)
    return Distribution(points.reshape(-1, X.shape[1]), rows, probabilities.ravel())


def has_exact_worst_case(model: Model, problem: RobustProblem) -> TypeGuard[LinearModel]:
    """Return whether each adversary faces a single linear output."""
    adversary_count = len(problem.loss.split_targets(problem.y))
    return isinstance(model, LinearModel) and len(model.coef) == adversary_count


def _make_objectives(model: Model, problem: RobustProblem) -> list[AttackObjective]:
    """Return an objective for each output of a regression, which has its own adversary."""
    if isinstance(model, LinearModel):
        head = SoftmaxHead(len(model.coef), problem.loss)
        return [
            HeadAttackObjective(
                head, model.compute_outputs(problem.X), problem.y, problem.cost, model.coef.T
            )
        ]
    if isinstance(model, BlackBoxModel):
        return [
            BlackBoxObjective(model, problem, *item)
            for item in problem.loss.split_targets(problem.y)
        ]
    from skot.robust.evaluation.network_objectives import make_network_objectives

    return make_network_objectives(model, problem)
