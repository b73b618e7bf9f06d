"""A class for each loss. It holds everything that differs between the losses of a DRO problem.

Only the methods on tensors import torch.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, TypeVar

import numpy as np
from scipy.special import logsumexp

from skot._arrays import Array, compute_column_means, compute_weighted_quantile
from skot.robust.adversaries import logistic, squared
from skot.robust.adversaries.pinball import PinballAdversary
from skot.robust.adversaries.shifts import TwoPointDistribution, compute_worst_shifts
from skot.robust.adversaries.zero_one import compute_worst_error_rate
from skot.robust.limits import Limits

if TYPE_CHECKING:
    from torch import Tensor

ArrayOrTensor = TypeVar("ArrayOrTensor", Array, "Tensor")


_MAX_EXCESS_LOSS = 8  # over the null model's loss on a row, in units of a typical loss


class Loss(ABC):
    """The loss of a row, as a function of the model's outputs."""

    is_classification: ClassVar[bool] = False
    degree: ClassVar[int] = 1  # scaling the targets of a regression scales its loss by this power
    is_quadratic: ClassVar[bool] = False  # ridge then solves the linear problem at epsilon = 0
    linear_learning_rate: ClassVar[float]  # of Adam, for one feature
    min_epoch_count: ClassVar[int]  # of a network, unless those take many steps

    @abstractmethod
    def count_linear_outputs(self, n_outputs: int) -> int:
        """Return the number of coefficient rows of a linear model."""

    @abstractmethod
    def split_targets(self, y: Array) -> list[tuple[slice, Array]]:
        """Return the model's outputs and the target of each independent adversary."""

    @abstractmethod
    def get_strata(self, y: Array) -> Array:
        """Return the index of each row's stratum, which cross-validation folds balance."""

    @abstractmethod
    def compute_values(self, outputs: Array, y: Array) -> Array:
        """Return the loss of each row, averaged over outputs."""

    @abstractmethod
    def compute_null_outputs(self, y: Array, weight: Array, n_outputs: int) -> Array:
        """Return the best constant outputs, under weights that sum to 1."""

    def compute_loss_caps(self, y: Array, weight: Array, n_outputs: int) -> tuple[Array, Array]:
        """Return each row's loss under the null model, and the cap on its validation loss.

        The cap bounds the influence of a row whose outlying features give an absurd prediction.
        """
        outputs = self.compute_null_outputs(y, weight, n_outputs)
        null = self.compute_values(np.broadcast_to(outputs, (len(y), len(outputs))), y)
        return null, null + _MAX_EXCESS_LOSS * self._compute_loss_scale(null, weight)

    def cap_outputs(self, outputs: Array, y: Array, caps: Array) -> Array:
        """Return outputs under which no row affects `compute_score` beyond its entry of `caps`."""
        return outputs

    def fit_target_scaling(self, y: Array, weight: Array, centered: bool) -> tuple[Array, Array]:
        """Return the offset and the unit of a network's outputs."""
        return np.zeros(1), np.ones(1)

    def scale_targets(self, y: Array, offset: Array, unit: Array) -> Array:
        """Return the targets of outputs from which that offset and unit are removed."""
        return y

    def compute_graded_values(self, outputs: Array, y: Array) -> Array:
        """Return an increasing function of each row's loss that has no flat parts."""
        return self.compute_values(outputs, y)

    def compute_shift_loss(self, mean_square: float) -> float:
        """Return the loss that errors of this `mean_square` in the outputs can add."""
        return mean_square

    def _compute_loss_scale(self, null: Array, weight: Array) -> float:
        return float(weight @ null)

    @abstractmethod
    def compute_score(self, outputs: Array, y: Array, weight: Array) -> float:
        """Return the default score of a search, under weights that sum to 1."""

    @abstractmethod
    def compute_tensor_values(self, outputs: "Tensor", y: "Tensor") -> "Tensor":
        """Return the loss for one adversary's outputs, which lie along the last axis."""

    @abstractmethod
    def compute_surrogate(self, outputs: "Tensor", y: "Tensor") -> "Tensor":
        """Return an increasing function of that loss whose gradient does not vanish with it."""

    @abstractmethod
    def compute_worst_case(
        self, output: Array, y: Array, coef_norm: float, weight: Array, limits: Limits
    ) -> TwoPointDistribution:
        """Return the exact worst case of one linear output, with moves along its coefficients."""

    def compute_worst_risk(
        self, output: Array, y: Array, coef_norm: float, weight: Array, limits: Limits
    ) -> float:
        """Return the risk of `compute_worst_case`."""
        return self.compute_worst_case(output, y, coef_norm, weight, limits).risk


class RegressionLoss(Loss):
    """A function of the residual. Each output has its own adversary."""

    linear_learning_rate, min_epoch_count = 0.15, 70

    @abstractmethod
    def compute_residual_losses(self, residual: ArrayOrTensor) -> ArrayOrTensor:
        """Return the loss of each entry of y − prediction."""

    def count_linear_outputs(self, n_outputs: int) -> int:
        return n_outputs

    def split_targets(self, y: Array) -> list[tuple[slice, Array]]:
        return [(slice(k, k + 1), column) for k, column in enumerate(y.T)]

    def get_strata(self, y: Array) -> Array:
        return np.zeros(len(y), int)

    def compute_values(self, outputs: Array, y: Array) -> Array:
        return self.compute_residual_losses(y.reshape(outputs.shape) - outputs).mean(1)

    def cap_outputs(self, outputs: Array, y: Array, caps: Array) -> Array:
        factor = np.minimum(caps / np.maximum(self.compute_values(outputs, y), 1e-300), 1)
        return y + (outputs - y) * factor[:, None] ** (1 / self.degree)

    def fit_target_scaling(self, y: Array, weight: Array, centered: bool) -> tuple[Array, Array]:
        offset = compute_column_means(y, weight) if centered else np.zeros(y.shape[1])
        return offset, np.sqrt(weight @ (y - offset) ** 2)

    def scale_targets(self, y: Array, offset: Array, unit: Array) -> Array:
        return (y - offset) / unit

    def compute_score(self, outputs: Array, y: Array, weight: Array) -> float:
        """Return the fraction of the null model's loss that is explained: R², or D².

        As in `r2_score`, a constant target scores 1 if it is met and else 0.
        """
        if len(y) < 2:
            return np.nan
        null = weight @ self.compute_residual_losses(
            y - self.compute_null_outputs(y, weight, y.shape[1])
        )
        error = weight @ self.compute_residual_losses(y - outputs)
        return 1 - np.divide(error, null, out=1.0 * (error > 0), where=null > 0).mean()

    def compute_tensor_values(self, outputs: "Tensor", y: "Tensor") -> "Tensor":
        return self.compute_residual_losses(y - outputs[..., 0])


@dataclass(frozen=True)
class SquaredError(RegressionLoss):
    degree, is_quadratic = 2, True

    def compute_residual_losses(self, residual: ArrayOrTensor) -> ArrayOrTensor:
        return residual**2

    def compute_null_outputs(self, y: Array, weight: Array, n_outputs: int) -> Array:
        return compute_column_means(y, weight)

    def compute_surrogate(self, outputs: "Tensor", y: "Tensor") -> "Tensor":
        error = outputs[..., 0] - y
        return error.where(error >= 0, -error)  # unlike `abs`, it has a nonzero gradient at zero

    def compute_worst_risk(
        self, output: Array, y: Array, coef_norm: float, weight: Array, limits: Limits
    ) -> float:
        return float(squared.compute_risk_and_multiplier(y - output, coef_norm, weight, limits)[0])

    def compute_worst_case(
        self, output: Array, y: Array, coef_norm: float, weight: Array, limits: Limits
    ) -> TwoPointDistribution:
        shift, _ = compute_worst_shifts(y - output, weight, limits)
        noise = np.sqrt(max(limits.rho - weight @ shift**2, 0.0))
        return TwoPointDistribution(
            self.compute_worst_risk(output, y, coef_norm, weight, limits),
            np.array([noise - shift, -noise - shift]),
            np.full((2, len(y)), 0.5),
        )


@dataclass(frozen=True)
class PinballLoss(RegressionLoss):
    """scale·max(τ·r, (τ − 1)·r). The absolute error is τ = ½ with a scale of 2."""

    quantile: float
    scale: float = 1.0

    def compute_residual_losses(self, residual: ArrayOrTensor) -> ArrayOrTensor:
        return self.scale * ((self.quantile - 0.5) * residual + abs(residual) / 2)

    def compute_null_outputs(self, y: Array, weight: Array, n_outputs: int) -> Array:
        return np.array(
            [compute_weighted_quantile(column, weight, self.quantile) for column in y.T]
        )

    def compute_shift_loss(self, mean_square: float) -> float:
        return self.scale * math.sqrt(self.quantile * (1 - self.quantile) * mean_square)

    def compute_surrogate(self, outputs: "Tensor", y: "Tensor") -> "Tensor":
        residual = y - outputs[..., 0]
        return (self.quantile * residual).where(residual >= 0, (self.quantile - 1) * residual)

    def compute_worst_case(
        self, output: Array, y: Array, coef_norm: float, weight: Array, limits: Limits
    ) -> TwoPointDistribution:
        adversary = PinballAdversary(weight, limits, quantile=self.quantile)
        risk, moves, probabilities = adversary.compute_worst_case(y - output, coef_norm)
        return TwoPointDistribution(self.scale * risk, -moves, probabilities)


@dataclass(frozen=True)
class LogLoss(Loss):
    """Cross-entropy. The target holds class indices, and a single output is a log-odds."""

    is_classification = True
    linear_learning_rate, min_epoch_count = 0.6, 20  # a classifier overfits sooner

    def count_linear_outputs(self, n_outputs: int) -> int:
        return 1 if n_outputs == 2 else n_outputs

    def split_targets(self, y: Array) -> list[tuple[slice, Array]]:
        return [(slice(None), y)]

    def get_strata(self, y: Array) -> Array:
        return y

    def compute_values(self, outputs: Array, y: Array) -> Array:
        return np.logaddexp(0, self.compute_graded_values(outputs, y))

    def compute_graded_values(self, outputs: Array, y: Array) -> Array:
        return compute_wrong_class_log_odds(outputs, y)

    def compute_null_outputs(self, y: Array, weight: Array, n_outputs: int) -> Array:
        logits = np.log(np.maximum(np.bincount(y, weight, n_outputs), 1e-20))
        return logits[1:] - logits[0] if n_outputs == 2 else logits

    def compute_shift_loss(self, mean_square: float) -> float:
        return logistic.CRITICAL_BETA * mean_square

    def _compute_loss_scale(self, null: Array, weight: Array) -> float:
        return 1.0  # one nat

    def compute_score(self, outputs: Array, y: Array, weight: Array) -> float:
        """Return the accuracy."""
        predicted = outputs[:, 0] > 0 if outputs.shape[1] == 1 else outputs.argmax(1)
        return float(weight @ (predicted == y))

    def compute_tensor_values(self, outputs: "Tensor", y: "Tensor") -> "Tensor":
        from torch.nn.functional import softplus

        if outputs.shape[-1] == 1:
            return softplus(self.compute_surrogate(outputs, y), threshold=40)
        labels = y.expand(outputs.shape[:-1])[..., None]
        return -outputs.log_softmax(-1).gather(-1, labels)[..., 0]

    def compute_surrogate(self, outputs: "Tensor", y: "Tensor") -> "Tensor":
        if outputs.shape[-1] == 1:
            return outputs[..., 0] * (1 - 2 * y)
        labels = y[..., None]
        others = outputs.scatter(-1, labels, -np.inf).logsumexp(-1)
        return others - outputs.gather(-1, labels)[..., 0]

    def compute_worst_case(
        self, output: Array, y: Array, coef_norm: float, weight: Array, limits: Limits
    ) -> TwoPointDistribution:
        sign = 1 - 2 * y
        worst = logistic.LogisticAdversary(weight, limits).compute_worst_case(
            sign * output, coef_norm
        )
        return worst._replace(moves=sign * worst.moves)


@dataclass(frozen=True)
class ZeroOneLoss(LogLoss):
    """The error rate. It is only evaluated, with the log-odds as the attack's surrogate."""

    def compute_values(self, outputs: Array, y: Array) -> Array:
        return 1.0 * ((outputs[:, 0] > 0 if outputs.shape[1] == 1 else outputs.argmax(1)) != y)

    def compute_tensor_values(self, outputs: "Tensor", y: "Tensor") -> "Tensor":
        predicted = outputs[..., 0] > 0 if outputs.shape[-1] == 1 else outputs.argmax(-1)
        return (predicted != y).to(outputs.dtype)

    def compute_worst_case(
        self, output: Array, y: Array, coef_norm: float, weight: Array, limits: Limits
    ) -> TwoPointDistribution:
        distance = np.abs(output) / coef_norm if coef_norm else np.full(len(y), np.inf)
        worst = compute_worst_error_rate(
            distance, self.compute_values(output[:, None], y) > 0, weight, limits
        )
        return worst._replace(moves=(1 - 2 * y) * worst.moves)


def make_loss(name: str, quantile: float = 0.5) -> Loss:
    """Return the loss that a `loss` parameter names."""
    return {
        "squared_error": SquaredError(),
        "absolute_error": PinballLoss(0.5, scale=2.0),
        "quantile": PinballLoss(float(quantile)),
        "log_loss": LogLoss(),
        "zero_one": ZeroOneLoss(),
    }[name]


def compute_wrong_class_log_odds(logits: Array, y: Array) -> Array:
    """Return the log-odds of any class but the label. The log-loss is their softplus."""
    if logits.shape[-1] == 1:
        return logits[..., 0] * (1 - 2 * y)
    is_label = y[:, None] == np.arange(logits.shape[-1])
    return logsumexp(np.where(is_label, -np.inf, logits), axis=-1) - (logits * is_label).sum(-1)
