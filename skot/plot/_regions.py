"""Displays of prediction regions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import numpy as np

from skot._arrays import Array, UserData
from skot.plot._base import Display
from skot.regression.estimator import TransportRegressor
from skot.regression.region import read_outputs

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_MAX_REGION_COUNT = 20


class RegionDisplay(Display):
    """The prediction regions of two outputs, for a few rows.

    Parameters
    ----------
    grids : ndarray of shape (n_samples, n_points, n_points, 2)
        A grid of outputs around each row's region.
    is_inside : ndarray of shape (n_samples, n_points, n_points)
        Whether the region holds each point of its grid.
    y : ndarray of shape (n_samples, 2), default=None
        The observed outputs.
    labels : pair of str, default=("output 0", "output 1")
        The names of the axes.
    """

    def __init__(
        self,
        grids: Array,
        is_inside: Array,
        *,
        y: Array | None = None,
        labels: Sequence[str] = ("output 0", "output 1"),
    ) -> None:
        self.grids, self.is_inside, self.y, self.labels = grids, is_inside, y, labels

    @classmethod
    def from_estimator(
        cls,
        estimator: TransportRegressor,
        X: UserData,
        y: UserData = None,
        *,
        coverage: float = 0.9,
        grid_resolution: int = 150,
        ax: "Axes | None" = None,
    ) -> Self:
        """Draw each row's region in its own colour.

        Parameters
        ----------
        estimator : TransportRegressor
            Fitted on two outputs.
        X : array-like of shape (n_samples, n_features)
            At most 20 rows.
        y : array-like of shape (n_samples, 2), default=None
            Their outputs, to mark as points.
        coverage : float, default=0.9
            The probability with which a region holds its row's outputs.
        grid_resolution : int, default=150
            Points along each axis of a row's grid.
        ax : matplotlib Axes, default=None
            Where to draw.

        Returns
        -------
        display : RegionDisplay
            The drawn display.
        """
        region = estimator.predict_region(X, coverage)
        if estimator.n_outputs_ != 2 or len(region) > _MAX_REGION_COUNT:
            raise ValueError(
                f"RegionDisplay draws 2 outputs for at most {_MAX_REGION_COUNT} rows; got "
                f"{estimator.n_outputs_} outputs and {len(region)} rows."
            )
        tail = (1 - coverage) / 50
        low, high = np.moveaxis(estimator.predict_quantiles(X, [tail, 1 - tail]), 2, 0)
        steps = np.linspace(-0.15, 1.15, grid_resolution)
        grids = low[:, None, None] + (high - low)[:, None, None] * np.stack(
            np.meshgrid(steps, steps), -1
        )
        # A count's region is drawn as the cells around its values.
        outputs = estimator._model_.distribution.outputs
        points = np.where(outputs.maps.domain[2, :, 0], grids.round(), grids).reshape(-1, 2)
        nearest = outputs.observe(outputs.locate_cells(points).point)
        points = np.where(np.isin([0, 1], outputs.maps.tied_columns), nearest, points)
        is_inside = region[np.arange(len(region)).repeat(grid_resolution**2)].contains(
            points.reshape(-1, 2)
        )
        names = estimator._output_names_
        return cls(
            grids,
            is_inside.reshape(grids.shape[:3]),
            y=None if y is None else read_outputs(y, names, low.shape),
            labels=list(map(str, names)) if names else ("output 0", "output 1"),
        ).plot(ax)

    def _draw(self, ax: "Axes") -> None:
        for k, (grid, is_inside) in enumerate(zip(self.grids, self.is_inside)):
            color = f"C{k % 10}"
            ax.contourf(grid[..., 0], grid[..., 1], is_inside, [0.5, 1.5], colors=color, alpha=0.3)
            if self.y is not None:
                ax.scatter(*self.y[k], color=color, edgecolor="black", zorder=3)
        ax.set(xlabel=self.labels[0], ylabel=self.labels[1])


class CoverageDisplay(Display):
    """The observed coverage of prediction regions, against the nominal one.

    Parameters
    ----------
    nominal, observed : ndarray of shape (n_levels,)
        The coverages that were requested, and those that were measured.
    n_samples : int
        The number of rows behind the measurements, which sets the band of sampling error.
    """

    def __init__(self, nominal: Array, observed: Array, n_samples: int) -> None:
        self.nominal, self.observed, self.n_samples = nominal, observed, n_samples

    @classmethod
    def from_estimator(
        cls,
        estimator: TransportRegressor,
        X: UserData,
        y: UserData,
        *,
        coverages: UserData = None,
        ax: "Axes | None" = None,
    ) -> Self:
        """Measure and draw the coverage of a fitted regressor's regions.

        Parameters
        ----------
        estimator : TransportRegressor
            A fitted regressor.
        X : array-like of shape (n_samples, n_features)
            Rows that neither `fit` nor `calibrate` saw.
        y : array-like of shape (n_samples,) or (n_samples, n_outputs)
            Their outputs.
        coverages : array-like of shape (n_levels,), default=None
            The nominal coverages. None is 0.1, 0.2, …, 0.9 and 0.95.
        ax : matplotlib Axes, default=None
            Where to draw.

        Returns
        -------
        display : CoverageDisplay
            The drawn display.
        """
        nominal = np.r_[1:10, 9.5] / 10 if coverages is None else np.sort(np.ravel(coverages))
        is_inside = np.array([estimator.predict_region(X, level).contains(y) for level in nominal])
        return cls(nominal, is_inside.mean(1), is_inside.shape[1]).plot(ax)

    def _draw(self, ax: "Axes") -> None:
        levels = np.linspace(0, 1, 101)
        error = 1.96 * np.sqrt(levels * (1 - levels) / self.n_samples)
        ax.fill_between(
            levels, levels - error, levels + error, color="0.85", label="95% sampling error"
        )
        ax.plot(self.nominal, self.observed, marker="o", label="regions")
        ax.set(xlabel="nominal coverage", ylabel="observed coverage", xlim=(0, 1), ylim=(0, 1))
        ax.legend()
