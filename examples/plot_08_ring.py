"""
Decision boundaries on the ring
===============================

A disc of one class lies inside a ring of the other, and the safest boundary is the circle midway
between them (dashed). One network is trained in three ways. Plain training (ERM) draws a sharp
step. Wasserstein DRO allows any row to move far, and so is uncertain in a wide band.
Martingale DRO has the same budget, but no row may be shifted by more than 0.25 on average, so its
band is narrower. Both put the boundary a little outside the circle, where rows are fewer.
"""

import matplotlib.pyplot as plt
import numpy as np

from skot import PerturbedMartingaleDROClassifier
from skot.datasets import make_ring

X, y = make_ring(300, random_state=0)
limits = {"ERM": (0, 0), "Wasserstein DRO": (0.1, np.inf), "martingale DRO": (0.1, 0.25)}
across, up = np.meshgrid(*[np.linspace(-3.2, 3.2, 250)] * 2)
grid = np.column_stack([across.ravel(), up.ravel()])

figure, axes = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained", sharey=True)
for ax, (name, (rho, epsilon)) in zip(axes, limits.items()):
    model = PerturbedMartingaleDROClassifier(
        rho, epsilon, hidden_layer_sizes=(32, 32), random_state=0
    )
    outer = model.fit(X, y).predict_proba(grid)[:, 1].reshape(up.shape)
    shading = ax.pcolormesh(across, up, outer, cmap="PuOr_r", vmin=0, vmax=1, alpha=0.7)
    ax.contour(across, up, outer, [0.5], colors="black")
    ax.add_patch(plt.Circle((0, 0), np.sqrt(2), fill=False, ls="--"))
    ax.scatter(*X[y < 0].T, s=6, color="white")
    ax.scatter(*X[y > 0].T, s=10, color="black", marker="^")
    ax.set(title=name, xlabel="x₁", ylabel="x₂", aspect="equal")
figure.colorbar(shading, label="probability of the ring")
plt.show()
