"""
What rho and epsilon do
=======================

The adversary has the same budget, rho, in all three panels. At epsilon = 0 it can only split each
row into two points around the original, and the best response is ridge. As epsilon grows it also
shifts rows away from the line. At epsilon = ∞ it spends everything on shifts, most on the rows
that already fit worst, and the best response is square-root ridge.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.linear_model import Ridge

from skot import PerturbedMartingaleDRO, worst_case_distribution

rng = np.random.default_rng(1)
X = np.linspace(-2, 2, 16)[:, None]
y = X[:, 0] + 0.8 * rng.standard_normal(16)
rho = 0.16

_, axes = plt.subplots(1, 3, figsize=(11, 3.9), layout="constrained", sharex=True, sharey=True)
for ax, epsilon in zip(axes, [0, 0.33, np.inf]):
    model = PerturbedMartingaleDRO(rho, epsilon).fit(X, y)
    worst = worst_case_distribution(model, X, y, rho=rho, epsilon=epsilon)
    ax.hlines(worst.y, X[worst.row, 0], worst.X[:, 0], color="0.7", zorder=0)
    ax.scatter(X, y, color="#0072B2", label="rows")
    ax.scatter(worst.X, worst.y, color="#E69F00", marker="x", label="worst distribution")
    ax.axline((0, model.intercept_), slope=model.coef_[0], color="black", label="fit")
    ax.set(title=f"rho = {rho}, epsilon = {epsilon}", xlabel="x", ylabel="y")
axes[0].legend()

# %%
# The slope moves from ridge's to square-root ridge's. The second minimises RMSE + √rho·abs(slope),
# which a plain grid finds here.

epsilons = np.linspace(0, 1.2, 60)
slopes = [PerturbedMartingaleDRO(rho, epsilon).fit(X, y).coef_[0] for epsilon in epsilons]
trials = np.linspace(0, 2, 2001)
root_ridge = trials[np.argmin((y[:, None] - X * trials).std(0) + np.sqrt(rho) * trials)]

_, ax = plt.subplots(figsize=(6.5, 3.5), layout="constrained")
ax.plot(epsilons, slopes, color="black", label="PerturbedMartingaleDRO")
ax.axhline(Ridge(len(X) * rho).fit(X, y).coef_[0], color="#0072B2", ls="--", label="Ridge")
ax.axhline(root_ridge, color="#E69F00", ls="-.", label="square-root ridge")
ax.axvline(np.sqrt(rho), color="0.6", ls=":", label="epsilon = √rho")
ax.set(xlabel="epsilon", ylabel="slope")
ax.legend()
plt.show()
