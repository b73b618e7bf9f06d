"""Cross-validation of a linear model's limits: one factorisation and one warm path a fold."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
from scipy.stats import rankdata
from sklearn.utils.parallel import Parallel, delayed

from skot._arrays import Array
from skot.robust.limits import Limits, SolverOptions
from skot.robust.linear.solver import LinearSolver
from skot.robust.models import LinearModel, RobustFitResult, SolverReport
from skot.robust.problem import RobustProblem
from skot.robust.tuning.folds import Fold

# Scores a fold's fits, given its validation problem and the indices of those rows.
FoldScorer: TypeAlias = Callable[[list[RobustFitResult], RobustProblem, Array], list[float]]

_EXTENSION = np.sqrt([10.0, 100.0])  # the factors beyond an edge that are tried next
_MAX_EXTENSIONS = 12
_MIN_EXTENSION_GAIN = 1e-5  # of the score
_TIE = 1e-12  # limits that do not bind give one model, up to the solver's rounding


@dataclass(frozen=True)
class Scores:
    grid: list[Limits]
    by_fold: Array  # (folds, points of the grid)
    failures: list[SolverReport]  # the fits that did not converge

    @property
    def best(self) -> int:
        """The first point with the best mean score."""
        mean = self.by_fold.mean(0)
        if np.isnan(mean).all():
            raise ValueError(
                f"scoring must give a number; got NaN at all {len(mean)} grid points. R² needs "
                "at least two validation rows in each fold of cv."
            )
        top = np.nanmax(mean)
        return int(np.argmax(mean >= top - _TIE * abs(top)))

    def merge_scores(self, other: "Scores") -> "Scores":
        """With the points by epsilon and then by rho, as a grid has them."""
        grid = self.grid + other.grid
        epsilons = [limits.epsilon for limits in grid]
        order = sorted(range(len(grid)), key=lambda k: (epsilons.index(epsilons[k]), grid[k].rho))
        by_fold = np.hstack([self.by_fold, other.by_fold])[:, order]
        return Scores([grid[k] for k in order], by_fold, self.failures + other.failures)

    def make_results_table(self) -> dict[str, object]:
        """``GridSearchCV``'s `cv_results_`, less the times."""
        mean = self.by_fold.mean(0)
        return {
            "param_epsilon": np.array([limits.epsilon for limits in self.grid]),
            "param_rho": np.array([limits.rho for limits in self.grid]),
            "params": [{"epsilon": epsilon, "rho": rho} for rho, epsilon in self.grid],
            **{f"split{k}_test_score": fold for k, fold in enumerate(self.by_fold)},
            "mean_test_score": mean,
            "std_test_score": self.by_fold.std(0),
            "rank_test_score": rankdata(np.nan_to_num(-mean, nan=np.inf), "min").astype(np.int32),
        }


@dataclass(frozen=True)
class Search:
    problem: RobustProblem
    folds: list[Fold]
    scorer: FoldScorer
    prepare: Callable[[RobustProblem], RobustProblem]  # weights a fold's training rows
    stopping: SolverOptions
    n_jobs: int | None

    def run(self, rhos: Sequence[float], epsilons: Sequence[float]) -> Scores:
        """Score every pair of limits."""
        return self._score_grid([Limits(rho, epsilon) for epsilon in epsilons for rho in rhos])

    def run_extending(self, rhos: Sequence[float], epsilons: Sequence[float]) -> Scores:
        """The same, going on beyond the best rho while it lies at an edge and still gains."""
        scores = self.run(rhos, epsilons)
        for _ in range(_MAX_EXTENSIONS):
            tried = sorted({limits.rho for limits in scores.grid})
            best = scores.grid[scores.best]
            if len(tried) == 1 or best.rho not in (tried[0], tried[-1]):
                break
            is_min, mean = best.rho == tried[0], scores.by_fold.mean(0)
            inner = scores.grid.index(best._replace(rho=tried[1] if is_min else tried[-2]))
            if not mean[scores.best] - mean[inner] > _MIN_EXTENSION_GAIN * abs(mean[inner]):
                break
            beyond = best.rho / _EXTENSION if is_min else best.rho * _EXTENSION
            scores = scores.merge_scores(self.run(beyond.tolist(), epsilons))
        return scores

    def _score_grid(self, grid: list[Limits]) -> Scores:
        tasks = (delayed(self._score_fold)(grid, fold) for fold in self.folds)
        scores, failures = zip(*Parallel(n_jobs=self.n_jobs)(tasks))
        return Scores(grid, np.array(scores), [report for fold in failures for report in fold])

    def _score_fold(self, grid: list[Limits], fold: Fold) -> tuple[list[float], list[SolverReport]]:
        training, validation = fold.split(self.problem)
        if not training.weight.any():
            raise ValueError(
                "sample_weight must be positive in each training fold; it is zero on all "
                f"{len(fold.train)} rows of one."
            )
        if not validation.weight.any():
            raise ValueError(
                "sample_weight must be positive in each validation fold of cv; it is zero on all "
                f"{len(fold.test)} rows of one. Drop those rows, or shuffle the folds."
            )
        fits = LinearSolver(self.prepare(training)).solve_path(grid, self.stopping)
        return self.scorer(fits, validation, fold.test), [
            report for _, report in fits if not report.converged
        ]


def compute_default_scores(
    is_weighted: bool,
    caps: Array | None,
    fits: list[RobustFitResult],
    validation: RobustProblem,
    rows: Array,
) -> list[float]:
    """Return the loss's own score of each fit. A scorer's checks would cost more than the products.

    A row whose loss exceeds its entry of `caps` is scored with a prediction at about that loss.
    """
    loss, y = validation.loss, validation.y
    weight = validation.weight if is_weighted else np.ones(len(y))
    models = [model for model, _ in fits if isinstance(model, LinearModel)]
    stacked = LinearModel(
        np.vstack([m.coef for m in models]), np.hstack([m.intercept for m in models])
    )
    scores = []
    for outputs in np.split(
        np.asfortranarray(stacked.compute_outputs(validation.X)), len(fits), axis=1
    ):
        if caps is not None:
            outputs = loss.cap_outputs(outputs, y, caps[rows])
        scores.append(loss.compute_score(outputs, y, weight / weight.sum()))
    return scores
