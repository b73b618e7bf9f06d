"""Displays of a search over the limits, and of worst-case risks."""

from collections.abc import Mapping
from itertools import cycle
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from skot._arrays import Array, UserData
from skot.plot._base import COLORS, Display
from skot.robust.evaluation.extraction import check_common_features
from skot.robust.evaluation.risk import worst_case_risk

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class LimitSearchDisplay(Display):
    """A heat map of cross-validated scores over rho and epsilon, with the best one outlined.

    Parameters
    ----------
    rhos, epsilons : ndarray
        The values tried, in ascending order.
    scores : ndarray of shape (n_epsilons, n_rhos)
        The mean held-out score of each pair.
    """

    def __init__(self, rhos: Array, epsilons: Array, scores: Array) -> None:
        self.rhos, self.epsilons, self.scores = rhos, epsilons, scores

    @classmethod
    def from_search(
        cls, search: BaseEstimator, *, metric: str = "score", ax: "Axes | None" = None
    ) -> Self:
        """Draw the results of a search.

        Parameters
        ----------
        search : estimator
            A fitted ``GridSearchCV``, over an estimator or a Pipeline, or a fitted
            :class:`~skot.PerturbedMartingaleDROCV` or its classifier. If it varied other
            parameters too, each cell shows their best score.
        metric : str, default="score"
            The scorer's name, if the search had several.
        ax : matplotlib Axes, default=None
            Where to draw.

        Returns
        -------
        display : LimitSearchDisplay
            The drawn display.
        """
        check_is_fitted(search, "cv_results_")
        results = search.cv_results_
        tried = [{k.split("__")[-1]: v for k, v in params.items()} for params in results["params"]]
        try:
            limits = np.array([(params["rho"], params["epsilon"]) for params in tried], float)
        except (KeyError, ValueError) as error:
            raise ValueError(
                "search must try numbers for both rho and epsilon; its first candidate is "
                f"{tried[0]}."
            ) from error
        (rhos, column), (epsilons, row) = (np.unique(v, return_inverse=True) for v in limits.T)
        scores = np.full((len(epsilons), len(rhos)), np.nan)
        np.fmax.at(scores, (row, column), results[f"mean_test_{metric}"])
        return cls(rhos, epsilons, scores).plot(ax)

    def _draw(self, ax: "Axes") -> None:
        from matplotlib.patches import Rectangle

        # A few very low scores would otherwise use up the colours.
        floor = np.nanquantile(self.scores, 0.25)
        image = ax.imshow(self.scores, origin="lower", aspect="auto", cmap="cividis", vmin=floor)
        ax.figure.colorbar(image, ax=ax, label="mean held-out score", extend="min")
        for (row, column), score in np.ndenumerate(self.scores):
            color = "black" if score > (floor + np.nanmax(self.scores)) / 2 else "white"
            text = f"{score:.3g}" if abs(score) < 1000 else f"{score:.0f}"
            ax.text(column, row, text, ha="center", va="center", color=color, fontsize="small")
        row, column = np.unravel_index(np.nanargmax(self.scores), self.scores.shape)
        ax.add_patch(Rectangle((int(column) - 0.5, int(row) - 0.5), 1, 1, fill=False, linewidth=2))
        ax.set_xticks(range(len(self.rhos)), [f"{rho:.2g}" for rho in self.rhos])
        ax.set_yticks(range(len(self.epsilons)), [f"{epsilon:.2g}" for epsilon in self.epsilons])
        ax.set(xlabel="rho", ylabel="epsilon")


class RiskCurveDisplay(Display):
    """The worst-case risk of several models, against the size of the perturbation.

    Parameters
    ----------
    sizes : ndarray of shape (n_sizes,)
        Root mean squared moves, that is √rho.
    risks : dict of str to ndarray of shape (n_sizes,)
        Each model's risks.
    """

    def __init__(self, sizes: Array, risks: dict[str, Array]) -> None:
        self.sizes, self.risks = sizes, risks

    @classmethod
    def from_estimators(
        cls,
        estimators: Mapping[str, BaseEstimator],
        X: UserData,
        y: UserData,
        *,
        sizes: UserData,
        epsilon: float = np.inf,
        cost_matrix: UserData = None,
        sample_weight: UserData = None,
        loss: str | None = None,
        quantile: float | None = None,
        space: Literal["features", "input"] = "features",
        ax: "Axes | None" = None,
    ) -> Self:
        """Draw each model's :func:`~skot.worst_case_risk` as the budget grows.

        Parameters
        ----------
        estimators : dict of str to estimator
            Fitted models, by the names for the legend.
        X, y : array-like
            The data to perturb; best rows that no model was fitted on.
        sizes : array-like of shape (n_sizes,)
            The values of √rho.
        epsilon : float, default=inf
            The limit on each row's mean move, at every size.
        cost_matrix, sample_weight : array-like, default=None
            As in :func:`~skot.worst_case_risk`.
        loss, quantile, space
            As there too. Models that preprocess X differently need ``space="input"``.
        ax : matplotlib Axes, default=None
            Where to draw.

        Returns
        -------
        display : RiskCurveDisplay
            The drawn display.
        """
        sizes = np.asarray(sizes, float)
        if space == "features":
            check_common_features(estimators, X)
        arguments = {
            "epsilon": epsilon,
            "cost_matrix": cost_matrix,
            "sample_weight": sample_weight,
            "loss": loss,
            "quantile": quantile,
            "space": space,
        }
        risks = {
            name: np.array(
                [worst_case_risk(model, X, y, rho=size**2, **arguments) for size in sizes]
            )
            for name, model in estimators.items()
        }
        return cls(sizes, risks).plot(ax)

    def _draw(self, ax: "Axes") -> None:
        styles = zip(cycle(COLORS), cycle("os^Dv"))
        for (name, risks), (color, marker) in zip(self.risks.items(), styles):
            ax.plot(self.sizes, risks, color=color, marker=marker, markersize=4, label=name)
        ax.set(xlabel="size of the perturbation, √rho", ylabel="worst-case risk")
        ax.legend()
