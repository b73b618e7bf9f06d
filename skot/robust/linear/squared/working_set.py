"""The rows that Newton's method visits, and a way to make them few.

The adversary either caps a row's shift at ±epsilon or leaves it in the *band* between. Near
the optimum almost no row changes side. The risk is linear in a capped row's residual and
quadratic in a band row's, so inactive rows are replaced by a handful of aggregate rows.
Like the shrinking of SVM solvers, this is a guess that is checked on all rows at the end.
"""

import numpy as np

from skot._arrays import Array, Matrix, compute_norm, iter_row_slices, to_dense
from skot.robust.linear.factorization import compute_gram_root
from skot.robust.linear.features import compute_gram
from skot.robust.linear.squared.smoothing import SmoothedIterate, SmoothedRisk

# A band row counts only through weight·r², so a heavy, tiny aggregate row is never capped.
_HEAVY_WEIGHT = 1e60
# Timed break-even points: gathering rows pays when they are this few, out of this many.
_GATHER_FRACTION, _GATHER_FROM = 1 / 8, 4096
# A collapse costs about a step on this many rows, and leaves an aggregate row for each column.
_COLLAPSE_FROM, _COLLAPSE_FROM_PER_COLUMN = 2000, 40
_MAX_ACTIVE_FRACTION = 1 / 4  # of the rows, or a collapse saves too little
_N_PROBED = 512  # rows, which estimate that fraction to two points


class WorkingSet:
    """Rows of the design, with the Gram matrix of those in the band."""

    def __init__(self, Z: Matrix, weight: Array, band: Array, band_gram: Array) -> None:
        self.Z, self.weight, self.band, self.band_gram = Z, weight, band, band_gram

    def sum(self, factor: Array) -> Array:
        """Σ factor_i·z_i, reading only the rows with a factor when they are few."""
        if len(factor) > _GATHER_FROM:
            used = factor != 0
            if np.count_nonzero(used) < _GATHER_FRACTION * len(factor):
                index = np.flatnonzero(used)
                return factor[index] @ self.Z[index]
        return factor @ self.Z

    def _compute_gram(self, mask: Array) -> Array:
        index = np.flatnonzero(mask)
        total = np.zeros_like(self.band_gram)
        for rows in iter_row_slices(len(index), len(total), min_size=len(total)):
            total += compute_gram(self.Z[index[rows]], self.weight[index[rows]])
        return total

    def set_band(self, band: Array) -> None:
        """Update the band's Gram matrix from the rows that changed side, if they are fewer."""
        changed = band != self.band
        n_changed = int(np.count_nonzero(changed))
        if n_changed == 0:
            return
        # Rebuild a band that is small too: subtracting would leave mostly rounding.
        if np.count_nonzero(band) <= max(n_changed, 4 * len(self.band_gram)):
            self.band_gram = self._compute_gram(band)
        else:
            entered, left = (
                self._compute_gram(changed & band),
                self._compute_gram(changed & self.band),
            )
            self.band_gram = self.band_gram + entered - left
        self.band = band

    def shrink_rows(
        self, point: SmoothedIterate, keep: Array, epsilon: float
    ) -> tuple["WorkingSet", Array]:
        """Replace all but some rows by aggregate rows. Returns the new residuals too."""
        index = np.flatnonzero(keep)
        blocks = [np.column_stack([to_dense(self.Z[index]), point.residual[index]])]
        weights = [self.weight[index]]

        in_band = np.abs(point.shift) < epsilon
        capped, banded = ~keep & ~in_band, ~keep & in_band
        if capped.any():
            blocks.append(self._compute_signed_mean(point, capped, epsilon)[None])
            weights.append(np.array([self.weight @ capped]))
        if banded.any():
            blocks.append(self._compute_moment_root(point, banded) / np.sqrt(_HEAVY_WEIGHT))
            weights.append(np.full(len(blocks[-1]), _HEAVY_WEIGHT))

        table, weight = np.vstack(blocks), np.concatenate(weights)
        Z, residual = table[:, :-1].copy(), table[:, -1].copy()
        return WorkingSet(
            Z, weight, np.zeros(len(Z), bool), np.zeros_like(self.band_gram)
        ), residual

    def _compute_signed_mean(self, point: SmoothedIterate, capped: Array, epsilon: float) -> Array:
        """The mean of these rows' [z, r], with the signs turned so that every r is positive."""
        signed = point.weighted_shift * capped
        return np.r_[self.sum(signed), signed @ point.residual] / (self.weight @ capped * epsilon)

    def _compute_moment_root(self, point: SmoothedIterate, banded: Array) -> Array:
        """A few rows whose [z, r] have the same second moments as these."""
        self.set_band(banded)
        weighted = self.weight * point.residual * banded
        cross = self.sum(weighted)[:, None]
        moments = np.block([[self.band_gram, cross], [cross.T, weighted @ point.residual]])
        return compute_gram_root(moments)[0]


def should_shrink_working_set(rows: WorkingSet) -> bool:
    row_count, feature_count = rows.Z.shape
    return row_count > _COLLAPSE_FROM + _COLLAPSE_FROM_PER_COLUMN * feature_count


def select_active_rows(
    old: SmoothedIterate, new: SmoothedIterate, risk: SmoothedRisk, margin: float
) -> Array | None:
    """Rows that steps `margin` times the last could move to another side; None if many."""
    rho, epsilon = risk.limits
    edge = epsilon * new.multiplier / new.s  # the residual at which a row is capped
    edge_move = abs(edge - epsilon * old.multiplier / old.s) if edge < np.inf else 0
    budget_binds = new.multiplier > risk.mu
    # A band that only the smoothing opens will close, unless the fit leaves no residuals.
    band_lasts = budget_binds or (epsilon**2 > rho and np.abs(new.shift).max() < epsilon)

    def find_active_among(rows: slice) -> Array:
        if band_lasts and not budget_binds:  # residuals shrink with mu, so compare the shifts
            shift_move = np.abs(new.shift[rows] - old.shift[rows])
            return epsilon - np.abs(new.shift[rows]) < margin * shift_move
        move = np.abs(new.residual[rows] - old.residual[rows])
        move += compute_norm(move) / np.sqrt(len(move))  # a row's last step may be small by chance
        beyond_edge = np.abs(new.residual[rows]) - edge
        if budget_binds:
            return np.abs(beyond_edge) < margin * (move + edge_move)
        return beyond_edge < margin * move

    probe = find_active_among(slice(None, None, max(1, len(new.residual) // _N_PROBED)))
    return find_active_among(slice(None)) if probe.mean() < _MAX_ACTIVE_FRACTION else None
