"""
A model for a new instrument
============================

A classifier learns the Wisconsin breast cancer data. It must then read rows from a simulated
second microscope, which overstates the texture and the "worst" measurements by a varying amount.
Given those rows without their labels, the DRO classifier learns to avoid that direction.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

from skot import PerturbedMartingaleDROClassifier

data = load_breast_cancer()
X, X_new, y, y_new = train_test_split(scale(data.data), data.target, test_size=0.5, random_state=0)
affected = np.array(["texture" in name or "worst" in name for name in data.feature_names])
drift = np.random.default_rng(0).normal(1, 0.5, (len(X_new), 1)) * affected

sizes, plain = np.linspace(0, 2, 9), PerturbedMartingaleDROClassifier().fit(X, y)
accuracies = {"no unlabelled rows": [], "re-centred rows": [], "X_target": []}
for size in sizes:
    Z = X_new + size * drift
    warned = PerturbedMartingaleDROClassifier().fit(X, y, X_target=Z)
    accuracies["no unlabelled rows"].append(plain.score(Z, y_new))
    accuracies["re-centred rows"].append(plain.score(Z - Z.mean(0) + X.mean(0), y_new))
    accuracies["X_target"].append(warned.score(Z, y_new))

_, ax = plt.subplots(figsize=(6.5, 3.8), layout="constrained")
for (name, values), color, marker in zip(
    accuracies.items(), ["#0072B2", "#E69F00", "#009E73"], "os^"
):
    ax.plot(sizes, values, color=color, marker=marker, label=name)
ax.set(xlabel="mean drift, in deviations", ylabel="accuracy on the new instrument")
ax.legend()
plt.show()
