"""Train on most points, select on the rest, then finish on all of them."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from skot import _training
from skot._training import Progress, map_tensors
from skot.transport.brenier.batches import iter_noisy_batches
from skot.transport.brenier.checkpoints import (
    Checkpoint,
    EarlyStopping,
    ValidationEvaluator,
)
from skot.transport.brenier.defaults import DECAY_RAMP, TrainingConfig
from skot.transport.brenier.jumps import soften_jumps
from skot.transport.brenier.minimax import Minimax, compute_minimization_gaps
from skot.transport.brenier.parameters import ICNNParameters
from skot.transport.brenier.potential import Potential
from skot.transport.brenier.problem import LatentProblem, LatentSample
from skot.transport.brenier.semidual import SemiDual

_N_CHECKS = 15
MIN_REFIT_FRACTION = 0.03  # a smaller fraction of the weight, held out, changes the map too little
_FINISH_STEPS, _FINISH_RATE = 1 / 5, 1 / 3  # as fractions of the plan's
_NEGLIGIBLE_LOSS = 0.005  # on a scale where each coordinate has unit variance
_AVERAGE_EVERY = 4  # steps: consecutive networks differ too little to be worth averaging
_AVERAGE_SPAN = 100  # steps, at most


@dataclass(frozen=True)
class TrainingReport:
    """Losses are semi-duals in latent coordinates, less that of the affine map."""

    n_iter: int
    loss_curve: list[float]
    validation_losses: list[float]
    validation_loss: float = 0.0  # of the selected network, before it saw the held-out points
    optimism: float = 0.0  # how far that loss fell once it had
    minimization_gap: float = 0.0
    is_truncated: bool = False


@dataclass(frozen=True)
class PotentialTrainingResult:
    potential: Potential  # in float64, on the CPU
    networks: list[ICNNParameters] | None  # for a warm start; None if the affine map won
    report: TrainingReport
    latest: list[ICNNParameters] | None = None  # where training stood, whichever was selected


def train_potential(
    problem: LatentProblem,
    config: TrainingConfig,
    start: list[ICNNParameters] | None,
    rng: np.random.Generator,
) -> PotentialTrainingResult:
    """Learn G, from the networks of an earlier fit if there are any."""
    trainer = _Trainer(problem, config, start, rng)
    validation = ValidationEvaluator(
        problem.source.validation, problem.target.validation, problem.parametrization
    )
    early_stopping = EarlyStopping(validation.evaluate_checkpoint(None, 0), validation.weights)
    if start is not None:
        early_stopping.record_checkpoint(validation.evaluate_checkpoint(trainer.copy_averages(), 0))

    # 1. Train without the held-out points, until the steps run out or their loss stops falling.
    unseen = max(side.validation_fraction for side in (problem.source, problem.target))
    final_step_count = int(_FINISH_STEPS * config.n_steps) if unseen > MIN_REFIT_FRACTION else 0
    n_steps = config.n_steps - final_step_count

    def should_stop(step_count: int) -> bool:
        checkpoint = validation.evaluate_checkpoint(trainer.copy_averages(), step_count)
        return early_stopping.record_checkpoint(checkpoint)

    training = problem.source.training, problem.target.training
    curve, n_iter = trainer.run(*training, n_steps, config.learning_rate, should_stop)
    is_truncated = n_iter == n_steps and _training.warn_if_not_converged(
        early_stopping.losses, config.n_steps, config.default_steps
    )
    chosen = final = early_stopping.select_checkpoint()

    # 2. Resume from the chosen network, on all points.
    if start is None:  # a network that overfits early must not train for long
        final_step_count = min(final_step_count, chosen.n_steps // 2)
    if chosen.networks is not None and final_step_count:
        trainer.restart_from(chosen.networks)
        all_rows = problem.source.all_rows, problem.target.all_rows
        more = trainer.run(*all_rows, final_step_count, _FINISH_RATE * config.learning_rate)
        curve, n_iter = curve + more.loss_curve, n_iter + more.n_iter
        finished = validation.evaluate_checkpoint(trainer.copy_averages(), n_iter)
        # Having now seen these points, a sound network can only do better on them.
        final = finished if finished.loss <= chosen.loss else chosen

    # 3. Widen its jumps, unless that shows in the loss. A warm start changes only by its steps.
    if final.networks is not None and start is None:
        g, *others = final.networks
        softened = validation.evaluate_checkpoint([soften_jumps(g, problem), *others], n_iter)
        final = softened if softened.loss <= final.loss + _NEGLIGIBLE_LOSS else final

    report = TrainingReport(
        n_iter,
        curve,
        early_stopping.losses,
        validation_loss=chosen.loss - early_stopping.affine.loss,
        optimism=chosen.loss - final.loss,
        minimization_gap=_compute_mean_gap(final, problem) if config.solver == "minimax" else 0.0,
        is_truncated=is_truncated,
    )
    latest = map_tensors(Tensor.cpu, trainer.copy_averages())
    return replace(_make_cpu_result(final, problem, report), latest=latest)


class _Trainer:
    """The networks that take the steps, and their running averages, which are less noisy."""

    def __init__(
        self,
        problem: LatentProblem,
        config: TrainingConfig,
        start: list[ICNNParameters] | None,
        rng: np.random.Generator,
    ) -> None:
        self.problem, self.config, self.rng, self.n_steps = problem, config, rng, 0
        like = problem.parametrization.coordinate_scale
        if start is None:
            start = [
                ICNNParameters.initialize(config.architecture, like, rng)
                for _ in range(config.n_networks)
            ]
        self.networks = map_tensors(
            lambda tensor: tensor.to(like, copy=True).requires_grad_(), start
        )
        self.averages = [network.copy() for network in self.networks]

    def copy_averages(self) -> list[ICNNParameters]:
        return [average.copy().project() for average in self.averages]

    def restart_from(self, networks: list[ICNNParameters]) -> None:
        for own, other in zip(self.networks, networks):
            own.move_towards(other, 1.0)

    def run(
        self,
        source: LatentSample,
        target: LatentSample,
        n_steps: int,
        rate: float,
        should_stop: Callable[[int], bool] = lambda step_count: False,
    ) -> Progress:
        config, parametrization = self.config, self.problem.parametrization
        decay_fraction = parametrization.coordinate_scale.new_zeros(())
        solver: SemiDual | Minimax
        if config.solver == "minimax":
            solver = Minimax(self.networks, parametrization, config, decay_fraction)
        else:
            solver = SemiDual(self.networks, parametrization, config, decay_fraction, target)
        sources, targets = (
            iter_noisy_batches(
                side, config.batch_size, self.problem.std, config.noise_std_ratio, self.rng
            )
            for side in (source, target)
        )

        def run_step(step_count: int) -> Tensor:
            self.n_steps += 1
            decay_fraction.fill_(min(1.0, self.n_steps / config.n_steps / DECAY_RAMP))
            loss = solver.step(sources, targets, step_count / n_steps)
            if step_count % _AVERAGE_EVERY == 0 or step_count == n_steps:
                span = min(
                    _AVERAGE_SPAN, step_count**0.7
                )  # short at first, while progress is quick
                for average, network in zip(self.averages, self.networks):
                    average.move_towards(network, min(1.0, _AVERAGE_EVERY / span))
            return loss

        check_every = _AVERAGE_EVERY * max(1, n_steps // (_N_CHECKS * _AVERAGE_EVERY))
        schedule = _training.Schedule(n_steps, rate, check_every, config.verbose)
        return _training.run_training_loop(run_step, solver.optimizers, schedule, should_stop)


def _compute_mean_gap(checkpoint: Checkpoint, problem: LatentProblem) -> float:
    if checkpoint.networks is None:
        return 0.0
    u, *_, weight = problem.source.validation
    conditions = problem.source.validation.get_conditions(slice(None))
    g, f = (
        problem.parametrization.make_potential(item).apply_conditions(conditions)
        for item in checkpoint.networks
    )
    gaps = compute_minimization_gaps(
        f, g, u.T.contiguous(), problem.parametrization.coordinate_scale
    )
    return float(np.average(gaps.cpu().numpy(), weights=weight))


def make_affine_result(feature_count: int) -> PotentialTrainingResult:
    like = torch.empty(0, dtype=torch.float64, device="cpu")
    return PotentialTrainingResult(
        Potential.make_identity(feature_count, like), None, TrainingReport(1, [0.0], [0.0])
    )


def _make_cpu_result(
    checkpoint: Checkpoint, problem: LatentProblem, report: TrainingReport
) -> PotentialTrainingResult:
    if checkpoint.networks is None:
        return replace(make_affine_result(len(problem.std)), report=report)
    potential = problem.parametrization.make_potential(checkpoint.networks[0])
    return PotentialTrainingResult(
        map_tensors(lambda tensor: tensor.cpu().double(), potential),
        map_tensors(lambda tensor: tensor.cpu(), checkpoint.networks),
        report,
    )
