"""
Colour transfer
===============

A photograph is a cloud of points in RGB space. The map from one cloud to another repaints the
photograph, and changes each pixel as little as it can. It is learned from 5,000 pixels and applied
to all 273,000. :meth:`~skot.ICNNTransport.interpolate` stops part of the way.

The photographs ship with scikit-learn: *china* is by danielbuechele and *flower* by vultilion,
both under CC BY 2.0.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_sample_image

from skot import ICNNTransport

china, flower = (load_sample_image(name) / 255 for name in ("china.jpg", "flower.jpg"))
rng = np.random.default_rng(0)
source, target = (rng.choice(photo.reshape(-1, 3), 5000) for photo in (china, flower))
transport = ICNNTransport(random_state=0).fit(source, target)

photos = {
    f"t = {t:g}": transport.interpolate(china.reshape(-1, 3), t).reshape(china.shape).clip(0, 1)
    for t in (0, 0.5, 1)
} | {"target": flower}

_, axes = plt.subplots(2, 4, figsize=(12, 4.8), layout="constrained", height_ratios=[2, 2.4])
for (top, bottom), (title, photo) in zip(axes.T, photos.items()):
    top.imshow(photo)
    top.set_title(title)
    top.set_axis_off()
    pixels = rng.choice(photo.reshape(-1, 3), 3000)
    bottom.scatter(pixels[:, 0], pixels[:, 2], c=pixels, s=6)
    bottom.set(xlabel="red", ylabel="blue", xlim=(0, 1), ylim=(0, 1), facecolor="0.85")
plt.show()
