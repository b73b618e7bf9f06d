"""A lower bound on the least worst-case risk, by Fenchel duality.

Fix feasible shifts t, and spend the rest of the budget on noise. For any coefficients,

    F ≥ mean((r + s·t)²) + (rho − mean(t²))·s².

Any vector a has x² ≥ 2·a·x − a². Apply that to x = r + s·t, with an a that is orthogonal to the
intercept and the pinned features. By Cauchy–Schwarz the coefficients then enter only through s:

    F ≥ 2·mean(a·y) − mean(a²) − 2·s·(‖mean(a·x)‖ − mean(a·t)) + (rho − mean(t²))·s².

The bound is the minimum over s, at the best multiples of a and of t. It is tight at the
optimum's a = r + s·t.
"""

from typing import NamedTuple

from skot._arrays import Array, compute_norm
from skot.robust.linear.design import Design
from skot.robust.linear.squared.smoothing import SmoothedIterate


class DualProjection(NamedTuple):
    """The vector Z·δ that is taken from r + s·t to make it orthogonal to the free columns."""

    delta: Array
    times_columns: Array  # its mean product with each column,
    times_residual: float  # with r,
    times_shift: float  # and with t


def compute_lower_bound(
    point: SmoothedIterate,
    mse: float,
    correlation: Array,
    correction: DualProjection,
    design: Design,
    rho: float,
) -> float:
    """The bound from a = r + s·t − Z·δ. `correlation` is that of r + s·t with the columns.

    A name like `a_y` stands for mean(a·y). Each is expanded, so that no row is read.
    """
    s, r_t = point.s, point.gain
    t_t = float(point.weighted_shift @ point.shift)
    a_z = correlation - correction.times_columns
    magnitude = mse**0.5 + compute_norm(design.column_norms * point.coef)
    a_x = compute_norm(design.discard_rounding(a_z, magnitude)[: design.movable_count])
    a_r = mse + s * r_t - correction.times_residual
    a_y = a_r + a_z @ point.coef
    a_a = mse + 2 * s * r_t + s * s * t_t - correction.delta @ (correlation + a_z)
    a_t = r_t + s * t_t - correction.times_shift

    denominator = a_a + _compute_norm_gain(a_x, a_t, t_t, rho)
    return a_y**2 / denominator if denominator > 0 else 0.0


def _compute_norm_gain(a_x: float, a_t: float, t_t: float, rho: float) -> float:
    """How far the best s lowers the bound, at the best multiple of t between 0 and 1."""
    if a_x <= a_t:  # the shifts outweigh every feature, and s = 0 is best
        return 0.0
    if a_t <= 0:  # the shifts add nothing, which gives ridge's bound
        return a_x**2 / rho
    if a_t * rho > a_x * t_t:  # the optimal multiple of t is 1
        return (a_x - a_t) ** 2 / (rho - t_t)
    return a_x**2 / rho - a_t**2 / t_t
