"""An estimator's parameters, checked against each other and sorted by who reads them."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol, Self, TypeAlias

import numpy as np

from skot._arrays import UserData
from skot._validation import check_layer_sizes
from skot.robust.limits import SolverOptions

if TYPE_CHECKING:
    import torch
    from torch import nn

UserModule: TypeAlias = "nn.Module | Callable[[int, int], nn.Module]"
Solver: TypeAlias = Literal["exact", "cvxpy", "torch"]


class RobustHyperparameters(Protocol):
    """What an estimator with one pair of limits holds."""

    rho: float | Literal["auto"]
    epsilon: float | Literal["auto"]
    solver: Solver | Literal["auto"]
    hidden_layer_sizes: UserData
    module: "UserModule | None"
    transport_penalty: float | None
    tol: float | Literal["auto"]
    max_iter: int | Literal["auto"]
    batch_size: int | Literal["auto"]
    learning_rate: float | Literal["auto"]
    device: "str | torch.device"
    verbose: bool


def accepts_sparse(parameters: RobustHyperparameters) -> bool:
    """Whether a solver other than torch will run. It must not raise, since tags call it."""
    return parameters.solver != "torch" and not _needs_torch(parameters)


def _needs_torch(parameters: RobustHyperparameters) -> bool:
    nonlinear = parameters.module is not None or np.size(parameters.hidden_layer_sizes) > 0
    return nonlinear or parameters.transport_penalty is not None


@dataclass(frozen=True)
class AdversarialTrainingOptions:
    """What torch trains, and how."""

    hidden: tuple[int, ...]
    module: "UserModule | None"
    transport_penalty: float | None  # a fixed λ, which replaces rho
    max_iter: int | Literal["auto"]
    batch_size: int | Literal["auto"]
    learning_rate: float | Literal["auto"]
    device: "str | torch.device"
    verbose: bool

    @property
    def linear(self) -> bool:
        return not self.hidden and self.module is None


@dataclass(frozen=True)
class RobustSettings:
    rho: float | Literal["auto"]
    epsilon: float | Literal["auto"]
    solver: Solver
    stopping: SolverOptions
    training: AdversarialTrainingOptions

    @classmethod
    def from_estimator(cls, parameters: RobustHyperparameters) -> Self:
        training = AdversarialTrainingOptions(
            check_layer_sizes(parameters.hidden_layer_sizes),
            parameters.module,
            parameters.transport_penalty,
            parameters.max_iter,
            parameters.batch_size,
            parameters.learning_rate,
            parameters.device,
            bool(parameters.verbose),
        )
        if training.module is not None and training.hidden:
            raise ValueError(
                "Pass either module or hidden_layer_sizes, not both; got a module and "
                f"hidden_layer_sizes={training.hidden}."
            )
        if training.transport_penalty is not None and parameters.rho != "auto":
            raise ValueError(
                f"transport_penalty={training.transport_penalty} fixes the Lagrange multiplier, "
                f"so rho would be ignored; expected rho='auto', got {parameters.rho}."
            )
        if training.transport_penalty is not None and parameters.epsilon in ("auto", 0):
            raise ValueError(
                "transport_penalty needs an explicit epsilon > 0; got "
                f"epsilon={parameters.epsilon!r}."
            )
        stopping = SolverOptions(parameters.tol, parameters.max_iter)
        return cls(
            parameters.rho, parameters.epsilon, _resolve_solver(parameters), stopping, training
        )


def _resolve_solver(parameters: RobustHyperparameters) -> Solver:
    if parameters.solver == "auto":
        return "torch" if _needs_torch(parameters) else "exact"
    if parameters.solver != "torch" and _needs_torch(parameters):
        raise ValueError(
            f"solver={parameters.solver!r} fits only a linear model within the budget rho. "
            "hidden_layer_sizes, module and transport_penalty need solver='torch'."
        )
    return parameters.solver
