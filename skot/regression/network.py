"""A small multilayer perceptron for each fold, all trained at once as batched matrix products."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from skot._arrays import Array, map_rows
from skot._training import (
    Schedule,
    as_tensor,
    enable_autograd,
    iter_batches,
    make_adam,
    map_tensors,
    run_training_loop,
    step_optimizer,
)
from skot.regression.cross_fit import CrossFitOptions, Folds, TrainingSet

_WIDTHS, _LEARNING_RATE = (64, 64), 0.03
_STEPS_PER_ROW, _MAX_STEPS = 2, 1100
_REFIT_FRACTION, _REFIT_LEARNING_RATE = 0.2, 0.005
_PRIOR_ROWS = 150  # the weight decay is this over the row count


class FoldNetworks(NamedTuple):
    weights: list[Tensor]  # each has the shape (folds, inputs, outputs)
    biases: list[Tensor]

    def forward(self, x: Tensor) -> Tensor:
        x = x.expand(len(self.weights[0]), -1, -1)
        for k, (weight, bias) in enumerate(zip(*self)):
            x = torch.baddbmm(bias, torch.nn.functional.silu(x) if k else x, weight)
        return x

    def predict(self, X: Array) -> Array:
        """Return an array of shape (rows, folds, outputs)."""
        networks = map_tensors(Tensor.double, self)
        size = len(self.weights[0]) * _WIDTHS[0]
        return map_rows(
            lambda rows: networks.forward(as_tensor(X[rows])).transpose(0, 1).numpy(), len(X), size
        )


def fit_fold_networks(
    data: TrainingSet, test_features: Array, folds: Folds, options: CrossFitOptions
) -> tuple[FoldNetworks, Array]:
    """Return the out-of-fold predictions, and the networks after further steps on all rows."""
    X, Y, weight, _ = data
    rng, row_count = np.random.default_rng(options.seed), len(X)
    like = torch.empty(0, dtype=torch.float32, device="cpu")
    is_training = np.zeros((len(folds), row_count, 1), bool)
    for k, (train, _) in enumerate(folds):
        is_training[k, train] = True
    with enable_autograd():
        inputs, targets, mask = (as_tensor(array, like) for array in (X, Y, is_training))
        shapes = list(pairwise([X.shape[1], *_WIDTHS, Y.shape[1]]))
        networks = FoldNetworks(
            [
                as_tensor(rng.normal(0, shape[0] ** -0.5, (len(folds), *shape)), like)
                for shape in shapes
            ],
            [like.new_zeros(len(folds), 1, size) for _, size in shapes],
        )
        networks = map_tensors(Tensor.requires_grad_, networks)
        optimizer = make_adam(*networks)
        optimizer.param_groups[0]["weight_decay"] = min(_PRIOR_ROWS / row_count, 1.0)
        batch_size = int(np.clip(row_count // 200, 80 if len(folds) > 5 else 160, 1024))
        batches = iter_batches(
            np.ones(row_count) if weight is None else weight, batch_size, rng, like
        )

        def run_step(step_count: int) -> Tensor:
            index, batch_weight = next(batches)
            errors = torch.nn.functional.huber_loss(
                networks.forward(inputs[index]),
                targets[index].expand(len(folds), -1, -1),
                "none",
                3.0,
            )
            step_optimizer(
                optimizer, loss := ((errors * mask[:, index]).mean(2) @ batch_weight).mean()
            )
            return loss

        step_count = min(_STEPS_PER_ROW * row_count, _MAX_STEPS)
        run_training_loop(
            run_step, [optimizer], Schedule(step_count, _LEARNING_RATE, 100, options.verbose)
        )
        predictions = np.full((len(test_features), Y.shape[1]), np.nan)
        for k, (_, test) in enumerate(folds):
            parts = ([tensor[k : k + 1].detach() for tensor in tensors] for tensors in networks)
            predictions[test] = FoldNetworks(*parts).predict(test_features[test])[:, 0]

        mask.fill_(1)
        step_count = 1 + int(_REFIT_FRACTION * step_count)
        schedule = Schedule(step_count, _REFIT_LEARNING_RATE, 100, options.verbose)
        run_training_loop(run_step, [optimizer], schedule)
    return map_tensors(Tensor.detach, networks), predictions
