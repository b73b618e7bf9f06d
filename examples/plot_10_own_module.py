"""
Your own convolutional module
=============================

``module`` takes any torch network that maps rows to logits. Rows arrive flat, so this one first
folds them into images. Prefer smooth activations: the adversary follows the loss's curvature.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

from skot import PerturbedMartingaleDROClassifier
from skot.plot import RiskCurveDisplay


def make_convolutional_network(n_features, n_outputs):
    return nn.Sequential(
        nn.Unflatten(1, (1, 8, 8)),
        nn.Conv2d(1, 16, 3),
        nn.ELU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.ELU(),
        nn.Flatten(),
        nn.Linear(128, n_outputs),
    )


X, y = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(X / 16, y, random_state=0)

models = {}
for name, rho in {"ERM": 0, "martingale DRO": 0.3}.items():
    model = PerturbedMartingaleDROClassifier(
        rho, 0.4, module=make_convolutional_network, random_state=0
    )
    models[name] = model.fit(X, y)
    print(f"{name}: test accuracy {model.score(X_test, y_test):.3f}")

display = RiskCurveDisplay.from_estimators(models, X_test, y_test, sizes=np.linspace(0, 0.6, 5))
display.ax_.set_ylabel("worst-case cross-entropy")
plt.show()
