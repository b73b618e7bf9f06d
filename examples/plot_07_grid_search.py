"""
Choosing rho and epsilon, beside a tuned Ridge
==============================================

One search on the diabetes data is scored by the held-out squared error, and one by the held-out
worst case of a stated threat model. Ridge is tuned by both scores too, so that the comparison is
fair.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge
from sklearn.metrics import mean_squared_error
from sklearn.model_selection import GridSearchCV, train_test_split
from sklearn.preprocessing import StandardScaler

from skot import PerturbedMartingaleDRO, make_robust_scorer
from skot.plot import LimitSearchDisplay, RiskCurveDisplay

X, X_test, y, y_test = train_test_split(*load_diabetes(return_X_y=True), random_state=1)
scaler = StandardScaler().fit(X)
X, X_test = scaler.transform(X), scaler.transform(X_test)

scorers = {"plain": "neg_mean_squared_error", "robust": make_robust_scorer(rho=0.5, epsilon=np.inf)}
grid = {"rho": [0.001, 0.01, 0.1, 0.5, 2], "epsilon": [0, 0.03, 0.1, 0.5, np.inf]}
models = {}
_, axes = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
for ax, (name, scoring) in zip(axes, scorers.items()):
    search = GridSearchCV(PerturbedMartingaleDRO(), grid, scoring=scoring).fit(X, y)
    ridge = GridSearchCV(Ridge(), {"alpha": np.logspace(-1, 4, 25)}, scoring=scoring).fit(X, y)
    models[f"DRO, {name} score"] = search.best_estimator_
    models[f"Ridge, {name} score"] = ridge.best_estimator_
    LimitSearchDisplay.from_search(search, ax=ax)
    ax.set_title(f"{name} score")

# %%
# Now perturb the test rows in three ways. The robust score gives up a fifth on clean rows. It wins
# that back only under heavy noise or an adversary, and not under this shift. The model hardly
# matters: tuned alike, Ridge is as good, and indeed at epsilon = ∞ the solution lies on ridge's
# path. What DRO adds here is that its parameters name the threat model: the fit at rho = 0.5 and
# epsilon = ∞ all but matches the robust search's best, with no search.

rng = np.random.default_rng(0)
sizes, rows, targets = np.linspace(0, 3, 7), np.tile(X_test, (50, 1)), np.tile(y_test, 50)
moves = {
    "noise in each row": rng.standard_normal(rows.shape) / np.sqrt(10),
    "one shift of all rows": np.ones(10) / np.sqrt(10),
}
_, axes = plt.subplots(1, 3, figsize=(12, 3.7), layout="constrained")
for ax, (title, move) in zip(axes, moves.items()):
    errors = {
        name: [mean_squared_error(targets, model.predict(rows + size * move)) for size in sizes]
        for name, model in models.items()
    }
    RiskCurveDisplay(sizes, errors).plot(ax)
    ax.set(title=title, ylabel="mean squared error")
RiskCurveDisplay.from_estimators(models, X_test, y_test, sizes=sizes / 3, ax=axes[2])
axes[2].set_title("the worst perturbation")
plt.show()
