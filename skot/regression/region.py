"""Joint prediction regions, and the conformal scores that set their size."""

import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from sklearn.utils import check_array

from skot._arrays import Array, UserData, map_rows
from skot._validation import check_probability, convert_tensor, get_column_labels, match_labels

if TYPE_CHECKING:
    from skot.regression.distribution import LocationScale, ResidualDistribution

_VOLUME_DRAW_COUNT = 128


class ConformalScores(NamedTuple):
    """Sorted scores of rows that the model did not see. A larger one is less typical."""

    region: Array
    interval: Array  # with a column for each output

    def find_rank(self, coverage: float) -> int:
        """Return the index of the score that a new row exceeds with probability 1 − coverage."""
        coverage, count = check_probability(coverage, "coverage"), len(self.region)
        rank = math.ceil(coverage * (count + 1) - 1e-9)
        if rank > count:
            raise ValueError(
                f"coverage={coverage} needs at least {math.ceil(coverage / (1 - coverage) - 1e-9)} "
                f"calibration rows; got {count}. Lower coverage, or calibrate on more rows."
            )
        return rank - 1


def read_outputs(
    y: UserData, names: list[Hashable] | None = None, shape: tuple[int, int] | None = None
) -> Array:
    """Return y as a 2-D array, with its columns in the order of `names`."""
    Y = check_array(convert_tensor(y), ensure_2d=False, dtype=np.float64, input_name="y")
    Y = Y.reshape(len(Y), -1)
    if where := match_labels(names, get_column_labels(y), "y"):
        Y = Y[:, list(where.values())]
    if shape is not None and Y.shape != shape:
        raise ValueError(
            f"y must have {shape[0]} rows and {shape[1]} outputs; got shape {Y.shape}."
        )
    return Y


class PredictionRegion:
    """For each of some rows, the set of outputs whose density is above a threshold.

    :meth:`TransportRegressor.predict_region` makes it. A region may be curved, or in several parts.

    Attributes
    ----------
    coverage : float
        The probability with which a row's region holds its outputs.
    """

    __module__ = "skot"

    def __init__(
        self,
        distribution: "ResidualDistribution",
        rows: "LocationScale",
        threshold: float,
        coverage: float,
        names: list[Hashable] | None,
    ) -> None:
        self._distribution, self._rows, self._threshold = distribution, rows, threshold
        self.coverage, self._names = coverage, names

    def __len__(self) -> int:
        return len(self._rows.location)

    def __getitem__(self, rows: UserData) -> "PredictionRegion":
        """Return the regions of some rows, by index, slice or mask."""
        selected = self._rows.take(np.atleast_1d(np.arange(len(self))[rows]))
        return PredictionRegion(
            self._distribution, selected, self._threshold, self.coverage, self._names
        )

    def __repr__(self) -> str:
        return f"PredictionRegion(n_samples={len(self)}, coverage={self.coverage})"

    def contains(self, y: UserData) -> Array:
        """Test whether each row's region holds its outputs.

        Parameters
        ----------
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            The outputs, one row for each region.

        Returns
        -------
        is_inside : ndarray of shape (n_samples,), dtype bool
            True where the region holds them.
        """
        Y = read_outputs(y, self._names, self._rows.location.shape)
        return self._distribution.compute_region_scores(self._rows, Y) >= self._threshold

    def volume(self) -> Array:
        """Estimate each region's volume in y's units, by importance sampling.

        Returns
        -------
        volume : ndarray of shape (n_samples,)
            A length, an area or a volume. Each value of a count adds a length of 1.
        """
        from skot.regression.distribution import draw_normal_points

        distribution, output_count = self._distribution, self._rows.location.shape[1]
        normal = draw_normal_points(_VOLUME_DRAW_COUNT, output_count)

        def compute_volumes(part: slice) -> Array:
            rows = self._rows.take(part)
            latent = distribution.draw_latent(rows, np.tile(normal, (len(rows.location), 1, 1)))
            copies = rows.take(np.arange(len(latent)).repeat(len(normal)))
            Y = distribution.outputs.observe(latent).reshape(-1, output_count)
            scores = distribution.compute_region_scores(copies, Y)
            # A draw that was clipped to a bound without an atom lies outside the support.
            cells, drawn = distribution.outputs.locate_cells(Y), latent.reshape(Y.shape)
            is_clipped = (cells.upper == cells.lower) & ~np.isclose(cells.point, drawn, 1e-6, 0)
            is_inside = (scores >= self._threshold) & np.isfinite(scores) & ~is_clipped.any(1)
            weight = np.exp(
                distribution.compute_log_unit(copies) - np.where(is_inside, scores, np.inf)
            )
            return weight.reshape(len(latent), -1).mean(1)

        return map_rows(compute_volumes, len(self), 4 * normal.size, min_size=1)
