"""
Adapt a classifier to a new scanner
===================================

Half of scikit-learn's handwritten digits keep their labels. The other half lose them, and pass
through a simulated scanner that is pale and blurred. The map from the first half to the second
makes labelled copies that look scanned, and the classifier learns from originals and copies alike.

This works because the distortion is near the gradient of a convex function, and the digits keep
their proportions. A map cannot undo a rotation, or a change in how people write.
"""

import matplotlib.pyplot as plt
import numpy as np
from scipy.ndimage import gaussian_filter
from sklearn.datasets import load_digits
from sklearn.svm import SVC

from skot import ICNNTransport

images, digit = load_digits(return_X_y=True)
X, y, truth = images[::2], digit[::2], digit[1::2]
Z = 4 + 0.6 * gaussian_filter(images[1::2].reshape(-1, 8, 8), (0, 0.6, 0.6)).reshape(-1, 64)

moved = ICNNTransport(random_state=0).fit(X, X_target=Z).transform(X)
before = SVC().fit(X, y).score(Z, truth)
after = SVC().fit(np.vstack([X, moved]), np.tile(y, 2)).score(Z, truth)

strips = {
    "labelled digits": (X, y),
    "the same, moved": (moved, y),
    f"other digits from the new scanner: accuracy {before:.2f} before, {after:.2f} after": (
        Z,
        truth,
    ),
}
figure = plt.figure(figsize=(10, 4), layout="constrained")
for strip, (title, (rows, labels)) in zip(figure.subfigures(3), strips.items()):
    strip.suptitle(title)
    for shown, ax in enumerate(strip.subplots(1, 10)):
        ax.imshow(rows[labels == shown][0].reshape(8, 8), cmap="gray_r", vmin=0, vmax=16)
        ax.set(xticks=[], yticks=[])
plt.show()
