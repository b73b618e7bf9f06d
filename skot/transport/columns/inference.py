"""Rows with tied or missing cells: a latent point for each, and the integral of a density."""

import math
from collections.abc import Callable

import torch
from scipy.stats import qmc
from torch import Tensor

from skot._training import as_tensor
from skot.transport.columns.column_maps import MIDDLE, Cells, ColumnMaps, compute_kronecker_points
from skot.transport.columns.imputation import (
    FACTOR_SWEEP_COUNT,
    AnyGaussian,
    FactorGaussian,
    Gaussian,
    sweep_cells,
)
from skot.transport.context import ConditionBatch

_MEDIAN_SWEEPS = 2
_DRAW_COUNT = 24  # for each row, in the integral of a density
_NARROW_INTERVAL = 0.2  # in conditional standard deviations: the midpoint rule is then accurate
_PROPOSAL_WIDTH = 1.4  # a sweep's conditional distributions are narrower than the joint one


def resolve_cells(
    maps: ColumnMaps,
    y: Tensor,
    context: ConditionBatch,
    get_gaussian: Callable[[], AnyGaussian],
    nan_columns: list[int] | None = None,
) -> Tensor:
    """Return a latent point for each row. A missing cell gets its conditional median.

    Given the `nan_columns`, it does not branch on the values.
    """
    may_branch = nan_columns is None
    if nan_columns is None:
        nan_columns = y.isnan().any(1).nonzero()[:, 0].tolist()
    tied_columns = maps.tied_columns if maps.is_gaussian else []
    if not (nan_columns or tied_columns):
        return maps.invert(y, context)
    gaussian, is_missing = get_gaussian(), y != y
    known = torch.where(is_missing, 0.0, y) if nan_columns else y
    if tied_columns and isinstance(gaussian, FactorGaussian):
        cells = maps.locate_middles(known, context, may_branch)
    else:
        cells = maps.locate_cells(known, context, with_intervals=bool(tied_columns))
    if nan_columns:
        cells = _open_cells(cells, is_missing, gaussian)
    columns = sorted({*nan_columns, *tied_columns}) if nan_columns else tied_columns
    cells = _settle_cells(cells, gaussian, columns)
    if maps.tie_rule == MIDDLE or isinstance(gaussian, FactorGaussian):
        return cells.point
    return sweep_cells(cells, gaussian, columns)[0]


def integrate_cells(
    maps: ColumnMaps,
    y: Tensor,
    context: ConditionBatch,
    get_gaussian: Callable[[], AnyGaussian],
    compute_log_density: Callable[[Tensor, ConditionBatch], Tensor],
    gap_draw_count: int,
    label_count: int,
) -> Tensor:
    """Return each row's log-density: the latent one, integrated over the row's intervals.

    Every row lacks `label_count` cells. One that lacks more, and at least two, takes
    `gap_draw_count` draws. If that is 0, unknown cells are drawn one at a time, as tied ones are.
    """
    is_missing = y.isnan()
    y = y.masked_fill(is_missing, 0.0)
    cells = maps.locate_cells(y, context)
    log_units, is_impossible = maps.compute_log_units(y, cells, context.category)
    log_unit = log_units.masked_fill(is_missing, 0.0).sum(0)
    is_unknown = is_missing | is_impossible
    columns = (is_unknown | (cells.upper > cells.lower)).any(1).nonzero()[:, 0].tolist()
    if not columns:
        return log_unit + compute_log_density(cells.point, context)

    gaussian = get_gaussian()
    cells = _settle_cells(_open_cells(cells, is_unknown, gaussian), gaussian, columns)
    if isinstance(gaussian, FactorGaussian):  # in so many dimensions, further draws add little
        position = compute_kronecker_points(torch.ones_like(context.row_index[:1]), len(y))
        cells = cells._replace(position=position)
        drawn, log_proposal = sweep_cells(cells, gaussian, columns, with_density=True)
        return log_unit + compute_log_density(drawn, context) - log_proposal
    mean, precision = gaussian.mean.expand_as(y), gaussian.precision / _PROPOSAL_WIDTH**2
    width = (cells.upper - cells.lower) * gaussian.precision.diagonal()[:, None].sqrt()
    is_wide = (width > _NARROW_INTERVAL).any(0)

    is_joint = is_unknown & (is_unknown.sum(0) > 1) & (gap_draw_count > 0)
    if is_joint.any():
        center, root = condition_on_known_cells(cells.point, is_joint, Gaussian(mean, precision))

    def compute_log_weight(points: Tensor, position: Tensor) -> Tensor:
        part = Cells(*(tensor[:, points] for tensor in cells))._replace(position=position[:, None])
        log_proposal = torch.zeros_like(part.point[0])
        if (is_open := is_joint[:, points]).any():
            # Unknown cells are drawn jointly: one at a time, correlated ones would hardly move.
            score = torch.special.ndtri(position)[:, None] * is_open
            step = torch.linalg.solve_triangular(root[points].mT, score.T[..., None], upper=True)
            drawn = center[:, points] + step[..., 0].T
            point, lower, upper = (torch.where(is_open, drawn, item) for item in part[:3])
            part = Cells(point, lower, upper, part.position)
            log_scale = root[points].diagonal(dim1=1, dim2=2).T.log()
            log_proposal += (log_scale - (score**2 + math.log(2 * math.pi)) * is_open / 2).sum(0)
        proposal = Gaussian(mean[:, points], precision)
        drawn, log_tied = sweep_cells(part, proposal, columns, with_density=True)
        return compute_log_density(drawn, context.select_points(points)) - log_proposal - log_tied

    if not is_wide.all():
        log_unit[~is_wide] += compute_log_weight(~is_wide, torch.full_like(y[:, 0], 0.5))
    is_hard = is_joint.sum(0) > label_count
    for points, count in (is_wide & ~is_hard, _DRAW_COUNT), (is_hard, gap_draw_count):
        if points.any():
            # A Latin hypercube, so that the draws of each column are stratified.
            design = as_tensor(qmc.LatinHypercube(len(y), scramble=False, seed=0).random(count), y)
            log_weights = [compute_log_weight(points, position) for position in design]
            log_unit[points] += torch.stack(log_weights).logsumexp(0) - math.log(count)
    return log_unit


def condition_on_known_cells(
    point: Tensor, is_unknown: Tensor, gaussian: Gaussian
) -> tuple[Tensor, Tensor]:
    """Return the unknown cells' mean, and for each row the Cholesky factor of their precision."""
    mask = is_unknown.T.to(point.dtype)
    matrices = gaussian.precision * mask[:, None] * mask[:, :, None] + torch.diag_embed(1 - mask)
    root = torch.linalg.cholesky(matrices)
    force = mask * (gaussian.precision @ ((point - gaussian.mean) * ~is_unknown)).T
    return gaussian.mean - torch.cholesky_solve(force[..., None], root)[..., 0].T, root


def _open_cells(cells: Cells, is_unknown: Tensor, gaussian: AnyGaussian) -> Cells:
    """Give the unknown cells the whole line."""
    return Cells(
        torch.where(is_unknown, gaussian.mean, cells.point),
        torch.where(is_unknown, -torch.inf, cells.lower.detach()),
        torch.where(is_unknown, torch.inf, cells.upper.detach()),
        torch.where(is_unknown, 0.5, cells.position),
    )


def _settle_cells(cells: Cells, gaussian: AnyGaussian, columns: list[int]) -> Cells:
    """Move the cells to their medians given each other, or to their positions given factors."""
    has_factors = isinstance(gaussian, FactorGaussian)
    position = cells.position if has_factors else torch.full_like(cells.point, 0.5)
    for _ in range(FACTOR_SWEEP_COUNT if has_factors else _MEDIAN_SWEEPS):
        point, _ = sweep_cells(cells._replace(position=position), gaussian, columns)
        cells = cells._replace(point=point)
    return cells
