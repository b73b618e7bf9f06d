"""OTT-JAX's expectile-regularised neural dual (ENOT), for a given time after compilation."""

import itertools
import sys
import time

import jax
import numpy as np
import optax
from ott.geometry.costs import PNormP
from ott.neural.methods.expectile_neural_dual import ExpectileNeuralDual
from ott.neural.networks.potentials import MLP

data = dict(np.load(sys.argv[1]))
feature_count, rng = data["source"].shape[1], np.random.default_rng(0)


def iter_batches(name):
    rows = np.float32(data[name])
    return (rows[rng.integers(len(rows), size=256)] for _ in itertools.count())


def train_enot(n_steps):
    def network(n_outputs):
        return MLP([*data["layers"].tolist(), n_outputs], act_fn=jax.nn.elu)

    def optimiser():
        return optax.adam(
            optax.cosine_decay_schedule(float(data["rate"]), n_steps, 1e-3), 0.9, 0.99
        )

    solver = ExpectileNeuralDual(
        feature_count,
        neural_f=network(1),
        neural_g=network(1),
        optimizer_f=optimiser(),
        optimizer_g=optimiser(),
        cost_fn=PNormP(2),
        expectile=0.99,
        expectile_loss_coef=0.3,
        num_train_iters=n_steps,
    )
    start = time.perf_counter()
    potentials = solver(*map(iter_batches, ("source", "target", "source", "target")))
    moved = np.asarray(potentials.transport(np.float32(data["new"])))
    return moved, time.perf_counter() - start


train_enot(10)
compiling, with_steps = train_enot(10)[1], train_enot(1010)[1]
n_steps = int(1000 * data["seconds"] / (with_steps - compiling))
moved, seconds = train_enot(n_steps)
np.savez(sys.argv[2], moved=moved, n_steps=n_steps, seconds=seconds - compiling)
