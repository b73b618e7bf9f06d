"""The estimator's parameters, sorted by who reads them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias

from skot._arrays import UserData
from skot._validation import Seed, check_layer_sizes, draw_seed
from skot.transport.brenier.options import PotentialTrainingOptions

if TYPE_CHECKING:
    import torch

Metric: TypeAlias = Literal["euclidean", "standardized", "rank"]


@dataclass(frozen=True)
class TransportSettings:
    metric: Metric | Literal["auto"]
    match_marginals: bool | Literal["auto"]
    n_clusters: int | None
    validation_fraction: float | Literal["auto"]
    training: PotentialTrainingOptions
    seed: int


class TransportHyperparameters(Protocol):
    """The parameters of `ICNNTransport` that the solvers read."""

    hidden_layer_sizes: UserData
    solver: Literal["semidual", "minimax"]
    metric: Metric | Literal["auto"]
    match_marginals: bool | Literal["auto"]
    n_clusters: int | None
    max_iter: int | Literal["auto"]
    batch_size: int | Literal["auto"]
    learning_rate: float | Literal["auto"]
    validation_fraction: float | Literal["auto"]
    n_inner: int
    convexity_penalty: float
    random_state: Seed
    device: "str | torch.device"
    verbose: bool


def read_settings(parameters: TransportHyperparameters) -> TransportSettings:
    sizes, matching = parameters.hidden_layer_sizes, parameters.match_marginals
    widths = "auto" if isinstance(sizes, str) else check_layer_sizes(sizes)
    if not widths:
        raise ValueError(f"hidden_layer_sizes must give at least one layer; got {sizes!r}.")
    training = PotentialTrainingOptions(
        parameters.solver,
        widths,  # type: ignore[arg-type]
        parameters.max_iter,
        parameters.batch_size,
        parameters.learning_rate,
        parameters.n_inner,
        parameters.convexity_penalty,
        parameters.device,
        bool(parameters.verbose),
    )
    return TransportSettings(
        parameters.metric,
        matching if isinstance(matching, str) else bool(matching),
        parameters.n_clusters,
        parameters.validation_fraction,
        training,
        draw_seed(parameters.random_state),
    )
