"""OTT-JAX's minimax ICNN solver, with CellOT's four layers of 64 units and ten inner steps."""

import itertools
import sys

import numpy as np
import optax
from ott.neural.methods.neuraldual import W2NeuralDual
from ott.neural.networks.icnn import ICNN

data, rng = dict(np.load(sys.argv[1])), np.random.default_rng(0)
dimension, unit = data["source"].shape[1], data["source"].std()


def iter_batches(name):
    rows = np.float32(data[name] / unit)
    return (rows[rng.integers(len(rows), size=256)] for _ in itertools.count())


solver = W2NeuralDual(
    dimension,
    *(ICNN(dimension, [64] * 4, pos_weights=True) for _ in "fg"),
    *(optax.adam(1e-3, 0.5, 0.9) for _ in "fg"),
    num_train_iters=500,
    num_inner_iters=10,
    back_and_forth=False,
    conjugate_solver=None,
    amortization_loss="objective",
    parallel_updates=False,
)
potentials = solver(*map(iter_batches, ("source", "target", "source", "target")))
np.savez(sys.argv[2], moved=unit * np.asarray(potentials.transport(np.float32(data["new"] / unit))))
