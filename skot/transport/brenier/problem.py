"""The input of a solver: two samples in latent coordinates."""

from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from skot._arrays import Array, Split
from skot.transport.brenier.parameters import PotentialParametrization

_MOMENT_ROWS = 50_000  # estimate a second moment to half a percent


class LatentSample(NamedTuple):
    """A sample in latent coordinates, in shuffled order and on the training device."""

    latent: Tensor  # a row for each point, since batches gather them
    cell: Tensor  # of each point: its row of features
    features: Tensor  # of the conditions
    weight: Array

    def get_conditions(self, rows: Tensor | slice) -> Tensor:
        """Some points' features, as columns."""
        return self.features.index_select(0, self.cell[rows]).T

    def take(self, rows: slice) -> "LatentSample":
        return LatentSample(self.latent[rows], self.cell[rows], self.features, self.weight[rows])

    def select_moment_rows(self) -> "LatentSample":
        """Enough rows to estimate a moment, with weights that sum to 1."""
        subsample = self.take(slice(_MOMENT_ROWS))
        return subsample._replace(weight=subsample.weight / subsample.weight.sum())


@dataclass(frozen=True)
class LatentProblem:
    """Two samples between which the best affine map is the identity."""

    source: Split[LatentSample]
    target: Split[LatentSample]
    std: Tensor  # of each coordinate, in both samples
    parametrization: PotentialParametrization
    size: float  # the effective number of rows in the smaller sample
    imputation_gain: float = 1.0  # imputations of tied cells regularise as noise would
