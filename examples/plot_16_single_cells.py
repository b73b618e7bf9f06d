"""
Predict a perturbation's response
=================================

Sparse counts of 300 genes, in two cell types that respond to a drug through different genes. No
cell is measured twice, yet the map gives each control cell the response of its own type.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy import sparse

from skot import ICNNTransport

rng = np.random.default_rng(0)
markers, responses = rng.normal(size=(2, 2, 300)) * (rng.random((2, 2, 300)) < 0.2)


def draw_cells(dose):
    kind = rng.integers(2, size=600)
    rate = np.exp(1.5 * markers[kind] + dose * responses[kind] - 1)
    return sparse.csr_array(np.log1p(rng.poisson(rate)))


controls, treated, new = draw_cells(0), draw_cells(1), draw_cells(0)
transport = ICNNTransport(random_state=0).fit(controls, X_target=treated)
shifted = new.toarray() + treated.mean(0) - controls.mean(0)
predictions = {"Mean shift": shifted, "ICNNTransport": transport.transform(new).toarray()}

# Each axis averages the genes that the drug raises most in one type.
programs = np.argsort(responses, axis=1)[:, -10:]
figure, axes = plt.subplots(1, 2, figsize=(9, 4), sharex=True, sharey=True, layout="constrained")
for ax, (name, predicted) in zip(axes, predictions.items()):
    samples = {"control": new.toarray(), "treated": treated.toarray(), "predicted": predicted}
    for label, cells in samples.items():
        ax.scatter(*cells[:, programs].mean(2).T, s=6, alpha=0.5, label=label)
    ax.set(title=name, xlabel="response genes of the first type")
axes[0].set_ylabel("response genes of the second type")
axes[0].legend(markerscale=2)
plt.show()
