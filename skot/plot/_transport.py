"""Displays of a map and of its samples."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.base import BaseEstimator

from skot._arrays import Array, UserData
from skot._table.containers import as_table
from skot._table.layout import Layout
from skot._table.sample import Sample
from skot._validation import get_column_labels
from skot.comparison import learn_layout, read_samples
from skot.plot._base import COLORS, Display
from skot.transport.columns.marginal import Marginal

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class TransportDisplay(Display):
    """A map in the plane: its samples, arrows from some rows, and a warped grid.

    Parameters
    ----------
    source, mapped : ndarray of shape (n_samples, 2)
        Rows and their images.
    target : ndarray of shape (n_target_samples, 2), default=None
        The target sample.
    grid : ndarray of shape (n_lines, n_points, 2), default=None
        The images of the grid's lines.
    n_arrows : int, default=40
        How many rows get an arrow.
    labels : pair of str, default=("feature 0", "feature 1")
        The names of the axes.
    """

    def __init__(
        self,
        source: Array,
        mapped: Array,
        *,
        target: Array | None = None,
        grid: Array | None = None,
        n_arrows: int = 40,
        labels: Sequence[str] = ("feature 0", "feature 1"),
    ) -> None:
        self.source, self.mapped, self.target = source, mapped, target
        self.grid, self.n_arrows, self.labels = grid, n_arrows, labels

    @classmethod
    def from_estimator(
        cls,
        estimator: BaseEstimator,
        X: UserData,
        X_target: UserData = None,
        *,
        n_arrows: int = 40,
        n_grid_lines: int = 13,
        ax: "Axes | None" = None,
    ) -> Self:
        """Draw a fitted map of two features.

        Parameters
        ----------
        estimator : transformer
            A fitted :class:`~skot.ICNNTransport`, or any other map of the plane.
        X : array-like of shape (n_samples, 2)
            Source rows.
        X_target : array-like of shape (n_target_samples, 2), default=None
            Target rows, to draw behind the mapped ones.
        n_arrows : int, default=40
            How many rows get an arrow.
        n_grid_lines : int, default=13
            Lines each way in the grid over the source; 0 for none.
        ax : matplotlib Axes, default=None
            Where to draw.

        Returns
        -------
        display : TransportDisplay
            The drawn display.
        """
        if np.shape(X)[1:] != (2,):
            raise ValueError(f"TransportDisplay draws two features; X has shape {np.shape(X)}.")
        X = as_table(X, "X")
        layout = Layout.from_table(X, None)
        names, source = layout.names, layout.read(X, "X").values
        grid = None
        if n_grid_lines:
            low, high = np.quantile(source, [0.005, 0.995], axis=0)
            across, along = np.meshgrid(np.linspace(0, 1, n_grid_lines), np.linspace(0, 1, 200))
            lines = np.stack([across.T, along.T], axis=-1)
            points = low + (high - low) * np.vstack([lines, lines[..., ::-1]]).reshape(-1, 2)
            table = points
            if names:
                columns = dict(zip(names, points.T))
                table = nw.from_dict(columns, backend=nw.get_native_namespace(X)).to_native()  # type: ignore[arg-type]
            grid = np.asarray(estimator.transform(table)).reshape(2 * n_grid_lines, -1, 2)

        return cls(
            source,
            np.asarray(estimator.transform(X)),
            target=None if X_target is None else layout.read_target(X_target, "X_target").values,
            grid=grid,
            n_arrows=n_arrows,
            labels=list(map(str, names)) if names else ("feature 0", "feature 1"),
        ).plot(ax)

    def _draw(self, ax: "Axes") -> None:
        for line in () if self.grid is None else self.grid:
            ax.plot(*line.T, color="0.75", linewidth=0.6, zorder=0)
        samples = {"target": self.target, "source": self.source, "mapped": self.mapped}
        for (name, rows), color in zip(samples.items(), ("0.55", *COLORS)):
            if rows is not None:
                ax.scatter(
                    rows[:, 0], rows[:, 1], s=5, color=color, alpha=0.6, linewidths=0, label=name
                )
        subsample = np.random.default_rng(0).permutation(len(self.source))[: self.n_arrows]
        if len(subsample):
            tails, moves = self.source[subsample], self.mapped[subsample] - self.source[subsample]
            ax.quiver(*tails.T, *moves.T, angles="xy", scale_units="xy", scale=1, width=0.003)
        ax.set(xlabel=self.labels[0], ylabel=self.labels[1])
        ax.legend(markerscale=3, loc="upper right", fontsize="small")


class ComparisonDisplay:
    """Each column's distribution function before and after a map, beside the target's.

    Parameters
    ----------
    samples : dict of str to sample
        The weighted rows of "target", "before" and "after", as `from_samples` reads them.
    names : list of str
        The name of each column.

    Attributes
    ----------
    ks_distance : dict of str to ndarray of shape (n_features,)
        Each column's KS distance from the target, "before" and "after".
    """

    def __init__(self, samples: dict[str, Sample], names: list[str]) -> None:
        self.names = names
        self._marginals = {
            name: [Marginal.from_column(column, sample.weight) for column in sample.values.T]
            for name, sample in samples.items()
        }
        self.ks_distance = {
            name: np.array(
                [
                    a.compute_ks_distance(b)
                    for a, b in zip(self._marginals[name], self._marginals["target"])
                ]
            )
            for name in ("before", "after")
        }

    @classmethod
    def from_samples(
        cls,
        X: UserData,
        moved: UserData,
        X_target: UserData,
        *,
        sample_weight: UserData = None,
        target_weight: UserData = None,
        max_columns: int = 8,
    ) -> Self:
        """Draw the columns of a source, of its image under a map, and of the target.

        Parameters
        ----------
        X, moved : array-like of shape (n_samples, n_features)
            Rows and their images; best rows that the map was not fitted on.
        X_target : array-like of shape (n_target_samples, n_features)
            The target. DataFrames match by column name.
        sample_weight, target_weight : array-like, default=None
            The weights of X's rows, and of the target's.
        max_columns : int, default=8
            How many columns to draw. If there are more, those furthest from the target are.

        Returns
        -------
        display : ComparisonDisplay
            The drawn display.
        """
        layout = learn_layout(X, moved, X_target)
        before, target = read_samples(layout, X, X_target, sample_weight, target_weight)
        _, after = read_samples(layout, X, moved, sample_weight, sample_weight)
        names = get_column_labels(X) or [f"feature {j}" for j in range(target.values.shape[1])]
        samples = {"target": target, "before": before, "after": after}
        return cls(samples, list(map(str, names))).plot(max_columns)

    def plot(self, max_columns: int = 8) -> Self:
        """Draw the display in a new figure.

        Parameters
        ----------
        max_columns : int, default=8
            How many columns to draw.

        Returns
        -------
        self : object
            The display, with `axes_` and `figure_` set.
        """
        from matplotlib import pyplot

        worst = np.argsort(-self.ks_distance["after"], kind="stable")
        shown = np.sort(worst[:max_columns])
        across = min(len(shown), 4)
        down = -(-len(shown) // across)
        self.figure_ = pyplot.figure(figsize=(2.9 * across, 2.4 * down), layout="constrained")
        self.axes_ = [self.figure_.add_subplot(down, across, k + 1) for k in range(len(shown))]
        levels = np.linspace(0.005, 0.995, 400)
        for ax, j in zip(self.axes_, shown):
            for (name, marginals), color in zip(self._marginals.items(), ("0.75", *COLORS)):
                width = 4 if name == "target" else 1.3
                ax.step(
                    marginals[j].quantile(levels),
                    levels,
                    where="post",
                    color=color,
                    linewidth=width,
                    label=name,
                )
            before, after = (distances[j] for distances in self.ks_distance.values())
            ax.set_title(f"KS distance {before:.2f} → {after:.2f}", fontsize="medium")
            ax.set_xlabel(self.names[j])
        self.figure_.supylabel("share of rows below", fontsize="medium")
        self.axes_[0].legend(fontsize="small")
        return self
