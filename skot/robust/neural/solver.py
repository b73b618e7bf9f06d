"""Train a linear model, an MLP or the user's module against the adversary."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from skot import _training
from skot._arrays import Array
from skot._device import CapturedStep, use_device
from skot._modules import attack_mode, is_standard_module
from skot._validation import resolve_auto
from skot.robust.limits import Limits
from skot.robust.models import LinearModel, Model
from skot.robust.neural import modules
from skot.robust.neural.adversary import (
    ASCENT_STEP_COUNT,
    PENALTY_STEP_COUNT,
    LineAdversary,
    Perturbation,
    compute_penalized_shifts,
)
from skot.robust.neural.initialization import initialize_module, select_trial_rows
from skot.robust.neural.modules import NetworkModel
from skot.robust.neural.perturbed_loss import PerturbedLoss
from skot.robust.neural.user_module import compute_checksum, prepare_for_inference
from skot.robust.problem import RobustProblem
from skot.robust.settings import AdversarialTrainingOptions

_GLOBAL_GENERATOR = threading.Lock()


def train_network(
    problem: RobustProblem,
    limits: Limits,
    training: AdversarialTrainingOptions,
    start: Model | None,
    seed: int,
) -> tuple[Model, _training.Progress]:
    """Fit by Adam. `start` is a model of the same shape, from which to go on."""

    problem = replace(problem, weight=problem.weight / problem.weight.sum())
    effective_limits = limits if problem.cost.movable.any() else Limits(0.0, limits.epsilon)
    rng = np.random.default_rng(seed)
    with (
        use_device(training.device) as device,
        nullcontext() if training.module is None else _seed_global_generator(seed, device),
    ):
        scaling, module = initialize_module(problem, effective_limits.rho, training, start, rng)
        dtype = torch.float64 if training.linear and device.type == "cpu" else torch.float32
        like = torch.empty(0, device=device, dtype=dtype)
        y = problem.loss.scale_targets(problem.y, scaling.level, scaling.unit)
        inputs = (problem.X - scaling.center) / scaling.scale
        task = PerturbedLoss.from_arrays(
            (module.double() if dtype == torch.float64 else module.float()).to(device),
            inputs,
            replace(problem, y=y),
            scaling.scale,
            like,
        )
        del inputs
        curve, n_iter = _run_adversarial_training(
            task, problem, effective_limits, training, scaling.unit, rng, seed
        )

        if isinstance(module, modules.MLP | modules.WhitenedLinear):
            network = NetworkModel(module.export_layers(), None, scaling)
        else:
            module = prepare_for_inference(module, select_trial_rows(problem, scaling))
            network = NetworkModel([], module, scaling, compute_checksum(training.module))
    return _convert_to_linear(network) if training.linear else network, _training.Progress(
        curve, n_iter
    )


def _convert_to_linear(network: NetworkModel) -> LinearModel:
    (layer,), scaling = network.layers, network.scaling
    coef = (layer.weight / scaling.scale[:, None] * scaling.unit).T
    return LinearModel(coef, layer.bias * scaling.unit + scaling.level - coef @ scaling.center)


@contextmanager
def _seed_global_generator(seed: int, device: torch.device) -> Iterator[None]:
    """A user's module draws from torch's global generator: seed it, and put it back after."""
    gpus = [device] if device.type == "cuda" else []
    with _GLOBAL_GENERATOR, torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            torch.cuda.default_generators[gpu.index].manual_seed(seed)
        yield


def _choose_training_defaults(
    problem: RobustProblem, training: AdversarialTrainingOptions
) -> tuple[int, int, float]:
    """Default steps, batch size and learning rate."""
    row_count, feature_count = problem.X.shape
    batch_size = resolve_auto(training.batch_size, 1024 if training.linear else 128)
    epoch = row_count / batch_size
    if not training.linear:
        rate = (
            0.003
            if training.module is not None
            else 0.1 / np.sqrt(max(32, feature_count, *training.hidden))
        )
        # Each of these is a number of passes over the rows, and the most steps that it may take.
        n_steps = max(min(100 + 2 * row_count, 800), min(20 * epoch, 20_000))
        n_steps = max(n_steps, min(problem.loss.min_epoch_count * epoch, 2500))
        return int(n_steps), batch_size, rate
    n_steps = int(
        min(120 + row_count / 2 + 5 * min(feature_count, row_count), 600 + 2 * feature_count, 3000)
    )
    return n_steps, batch_size, problem.loss.linear_learning_rate / feature_count**0.25


def _run_adversarial_training(
    task: PerturbedLoss,
    problem: RobustProblem,
    limits: Limits,
    training: AdversarialTrainingOptions,
    unit: Array,
    rng: np.random.Generator,
    seed: int,
) -> tuple[list[float], int]:
    planned, batch_size, rate = _choose_training_defaults(problem, training)
    n_steps = resolve_auto(training.max_iter, planned)
    schedule = _training.Schedule(
        n_steps,
        resolve_auto(training.learning_rate, rate),
        max(1, n_steps // 20),
        training.verbose,
    )
    like, model = task.inputs, task.model
    batches = _training.iter_batches(problem.weight, batch_size, rng, like)
    generator = torch.Generator().manual_seed(seed)
    optimizer = _training.make_adam([p for p in model.parameters() if p.requires_grad])
    penalty = _training.as_tensor(
        np.minimum((training.transport_penalty or 0.0) / unit**problem.loss.degree, 1e30), like
    )
    # One linear output has the same gradient everywhere. With more classes, the most likely wrong
    # one changes along the line.
    adversary_count = len(problem.loss.split_targets(problem.y))
    is_one_output = training.linear and problem.linear_output_count == adversary_count
    ascent_step_count = 1 if is_one_output else ASCENT_STEP_COUNT
    has_budget = training.transport_penalty is None and limits.rho > 0

    def compute_adversarial_loss(batch: PerturbedLoss, weight: Tensor, noise: Tensor) -> Tensor:
        """Return the adversarial loss, summed over the batch's outputs."""
        attack = Perturbation.from_shifts(like.new_zeros(batch.shape))
        penalty_term = like.new_zeros(())
        with attack_mode(model):
            if has_budget:
                adversary = LineAdversary(batch.compute_losses, weight, limits)
                attack = adversary.attack(batch.shape, noise, ascent_step_count)
            elif training.transport_penalty is not None:
                multipliers = penalty[batch.outputs]
                shifts = compute_penalized_shifts(
                    batch.compute_losses,
                    attack.moves[0],
                    multipliers,
                    limits.epsilon,
                    PENALTY_STEP_COUNT,
                )
                attack = Perturbation.from_shifts(shifts)
                penalty_term = multipliers @ (shifts.square().sum(-1) @ weight)
        losses = batch.compute_losses(attack.moves) * attack.probabilities
        return (losses @ weight).sum() - penalty_term

    def take_step(inputs: list[Tensor], _: None) -> Tensor:
        index, weight, noise = inputs
        batch, total = task.select_rows(index), like.new_zeros(())
        optimizer.zero_grad()
        for part in batch.split_outputs():
            loss = compute_adversarial_loss(part, weight, noise) / batch.shape[0]
            loss.backward()
            total = total + loss.detach()
        optimizer.step()
        return total

    # A user's own classes or hooks may change Python state, which a graph would not replay.
    can_capture = training.module is None or is_standard_module(model)
    captured_step = CapturedStep(take_step, optimizer, can_capture)

    def run_step(step_count: int) -> Tensor:
        index, weight = next(batches)
        shape = (len(index), task.shape[2]) if has_budget else (0,)
        noise = torch.randn(shape, generator=generator, dtype=like.dtype, device="cpu")
        return captured_step([index, weight, noise.to(like.device, non_blocking=True)], None)

    curve, n_iter = _training.run_training_loop(run_step, [optimizer], schedule)
    _training.warn_if_not_converged(curve, n_steps, planned)
    return curve, n_iter
