"""The Newton system of the smoothed risk.

The max in F is a function of the products s·r. Its Hessian in them is diag(weight)/multiplier on
the band, less a rank-one term while the budget binds. The rest is the chain rule through s =
‖coef‖.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from skot._arrays import Array
from skot.robust.linear.factorization import make_cholesky_solver
from skot.robust.linear.gram_design import GramDesign
from skot.robust.linear.squared.smoothing import SmoothedIterate, SmoothedRisk
from skot.robust.linear.squared.working_set import WorkingSet


class NewtonSystem(NamedTuple):
    solve: Callable[[Array], Array]  # with half the Hessian
    drift: Array  # −mu times the derivative of half the gradient in mu
    band_count: int


def build_newton_system(
    design: GramDesign,
    rows: WorkingSet,
    risk: SmoothedRisk,
    point: SmoothedIterate,
    shift_correlation: Array,
) -> NewtonSystem:
    """`shift_correlation` is mean(t·z), over all rows."""
    s, multiplier = point.s, point.multiplier
    band = np.abs(point.shift) < risk.limits.epsilon
    rows.set_band(band)
    band_count = int(np.count_nonzero(band))

    # The band's part of mean(t·z) and of mean(t²), from whichever side has fewer rows.
    if 2 * band_count < len(band):
        in_band = point.weighted_shift * band
        band_correlation, budget_used = rows.sum(in_band), in_band @ point.shift
    else:
        capped = point.weighted_shift * ~band
        band_correlation = shift_correlation - rows.sum(capped)
        budget_used = (point.weighted_shift - capped) @ point.shift

    # 1. With s held fixed: the squared error, and the band's shifts following their residuals.
    hessian = design.regularized_gram + s * s / multiplier * rows.band_gram
    # 2. The curvature of s itself, and of rho·s².
    hessian.flat[:: len(hessian) + 1] += risk.compute_shrinkage(point) * design.penalized
    # 3. The terms along ∇s, written as a symmetric product.
    s_gradient = design.penalized * point.coef / s
    radial = point.gain / s - multiplier * budget_used / s**2
    mixed = shift_correlation + band_correlation + radial / 2 * s_gradient
    product = np.outer(mixed, s_gradient)
    hessian -= product + product.T
    # 4. While the budget binds, its multiplier rises to cancel any growth in the band's budget.
    drift = multiplier / s * budget_used * s_gradient - s * band_correlation
    if multiplier > risk.mu and budget_used > 0:
        hessian -= np.outer(drift, drift / (multiplier * budget_used))
    return NewtonSystem(make_cholesky_solver(hessian), drift, band_count)
