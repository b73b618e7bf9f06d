"""Widen the map's jumps to the precision with which the samples locate them.

A jump lies where both samples have the same mass p on one side, and that mass has a standard error
of √(2p(1 − p)/n). Training makes it sharp all the same, which sends the rows between its estimated
and its true position to the wrong side. The mean over those positions has 0.7 of that squared
error, and lowering the sharpness of the units that form the jump approximates it.
"""

import torch
from torch import Tensor

from skot._training import as_tensor
from skot.transport.brenier.parameters import ICNNParameters
from skot.transport.brenier.problem import LatentProblem

# A unit's transition should hold this many standard errors of mass, as measured by Gini impurity.
_TRANSITION_MASS = 1.2
# Rows in a transition land between the target's modes, so all transitions share this mass, over √n.
_MAX_TOTAL_MASS = 4.5
_ITERATION_COUNT, _MIN_FACTOR = 5, 0.5  # a transition's mass is about inverse to the sharpness
_ROW_COUNT = 16_384


@torch.no_grad()
def soften_jumps(parameters: ICNNParameters, problem: LatentProblem) -> ICNNParameters:
    """Return a copy in which no unit is sharper than the sample size supports."""
    parameters, source = parameters.copy(), problem.source.all_rows.take(slice(_ROW_COUNT))
    points, conditions = source.latent.T.contiguous(), source.get_conditions(slice(None))
    weight = as_tensor(source.weight / source.weight.sum(), points)
    is_sharp = None
    for _ in range(_ITERATION_COUNT):
        G = problem.parametrization.make_potential(parameters).apply_conditions(conditions)
        by_layer = G.compute_softmax_weights(points)
        by_row = torch.cat([_compute_impurity(item) for item in by_layer])
        overall = torch.cat([_compute_impurity(item @ weight) for item in by_layer])
        required = _TRANSITION_MASS * (overall / problem.size).sqrt()
        # A unit with hardly any rows on one side is no jump, and softening would activate it.
        factor = torch.where(overall > 2 * required, by_row @ weight / required, 1.0)
        is_sharp = factor < 1 if is_sharp is None else is_sharp
        if not is_sharp.any():
            break
        total = float(by_row[is_sharp].amax(0) @ weight)
        factor = factor.clamp(max(_MIN_FACTOR, total * problem.size**0.5 / _MAX_TOTAL_MASS), 1)
        for layer, part in zip(parameters.layers, factor.split(parameters.architecture.widths)):
            layer.log_sharpness.add_(part.log()[:, None])
    return parameters


def _compute_impurity(softmax_weights: Tensor) -> Tensor:
    """Return 1 − Σ p² over a unit's arguments. A softplus gives only the first of its two."""
    if len(softmax_weights) == 1:
        return 2 * softmax_weights[0] * (1 - softmax_weights[0])
    return (1 - softmax_weights.square().sum(0)).clamp(min=0)
