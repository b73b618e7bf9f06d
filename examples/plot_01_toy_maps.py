"""
Checkerboard and eight Gaussians
================================

Both targets fall into separate pieces, so the optimal map has jumps. The gradient of a convex
network can approach a jump as closely as it needs. And because the optimal map is unique, fits
from different seeds agree, where a GAN would find a new map each time. Each square of
the checkerboard is filled from three others, and the map leaves seams where their proportions meet.
"""

import matplotlib.pyplot as plt
import numpy as np

from skot import ICNNTransport
from skot.datasets import make_checkerboard, make_eight_gaussians
from skot.plot import TransportDisplay

problems = {"checkerboard": make_checkerboard, "eight Gaussians": make_eight_gaussians}
_, axes = plt.subplots(2, 3, figsize=(11, 7.4), layout="constrained")
for row, (name, make) in zip(axes, problems.items()):
    source, target = make(4000, random_state=0)
    new, _ = make(2000, random_state=1)
    moved = []
    for seed, ax in enumerate(row):
        transport = ICNNTransport(random_state=seed).fit(source, target)
        TransportDisplay.from_estimator(transport, new, n_arrows=25, n_grid_lines=0, ax=ax)
        ax.set(title=f"{name}, seed {seed}", aspect="equal")
        moved.append(transport.transform(new))
    spread = np.var(moved, axis=0).sum(1).mean() / target.var(0).sum()
    print(f"{name}: the variance across seeds is {spread:.2%} of the target's")
plt.show()
