"""
Batch correction that keeps each class
======================================

Fisher's irises are dealt out to two batches with different mixes of species, and the second batch
is measured with a simulated error. A plain barycenter removes both differences, so it turns one
species into another. With ``n_clusters`` each batch keeps its own mix. No labels are used.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_iris

from skot import ICNNTransport

flowers, species = load_iris(return_X_y=True, as_frame=True)
names = ["petal length (cm)", "sepal width (cm)"]
is_second = np.random.default_rng(0).random(150) < np.where(species == 0, 0.75, 0.3)
measured = (flowers[names] + np.outer(is_second, [0.4, 0.6])).assign(batch=is_second)

panels = {"measured": measured}
for title, n_clusters in {"barycenter": None, "barycenter, n_clusters=2": 2}.items():
    transport = ICNNTransport(
        conditions=["batch"], target="barycenter", n_clusters=n_clusters, random_state=0
    )
    panels[title] = transport.set_output(transform="pandas").fit_transform(measured)

_, axes = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained", sharex=True, sharey=True)
for ax, (title, rows) in zip(axes, panels.items()):
    for batch, color in [(False, "#0072B2"), (True, "#E69F00")]:
        for is_setosa, marker, kind in [(True, "o", "setosa"), (False, "x", "the others")]:
            shown = rows[(is_second == batch) & ((species == 0) == is_setosa)]
            ax.scatter(
                *names,
                data=shown,
                s=16,
                color=color,
                marker=marker,
                label=f"batch {1 + batch}, {kind}",
            )
    ax.set(title=title, xlabel=names[0])
axes[0].set_ylabel(names[1])
axes[0].legend(fontsize="small")
plt.show()
