"""The Newton system of a generalised linear model, with a few terms of rank one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from skot._arrays import Array, Matrix


class Hessian(NamedTuple):
    """ZᵀW·diag(rows)·Z + shrinkage on the movable diagonal + vectorsᵀ·mixing·vectors."""

    rows: Array
    shrinkage: float
    vectors: Array
    mixing: Array


def run_conjugate_gradients(
    Z: Matrix,
    weight: Array,
    movable_count: int,
    hessian: Hessian,
    right: Array,
    precondition: Callable[[Array], Array],
    rtol: float,
    max_iter: int,
) -> tuple[Array, bool]:
    """Return the solution, and whether it reached `rtol` in the preconditioner's norm.

    SciPy's solver uses the Euclidean norm of the residual, which depends on the columns' units.
    """
    weighted, transposed = weight * hessian.rows, Z.T
    step, residual = np.zeros_like(right), right.copy()
    direction = precondition(residual)
    size = first_size = residual @ direction
    for _ in range(max_iter):
        image = transposed @ (weighted * (Z @ direction))
        image += (hessian.mixing @ (hessian.vectors @ direction)) @ hessian.vectors
        image[:movable_count] += hessian.shrinkage * direction[:movable_count]
        curvature = direction @ image
        if not curvature > 0:
            break
        step += size / curvature * direction
        residual -= size / curvature * image
        scaled = precondition(residual)
        size, previous = residual @ scaled, size
        if size <= rtol**2 * first_size:
            return step, True
        direction *= size / previous
        direction += scaled
    return step, False
