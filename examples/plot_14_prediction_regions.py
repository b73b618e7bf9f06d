"""
Prediction regions for two outputs
==================================

The outputs' noise lies along a curve, whose size grows with the input. A joint region follows it,
and is much smaller than the box of two intervals with the same coverage.
"""

import matplotlib.pyplot as plt
import numpy as np

from skot import TransportRegressor
from skot.plot import CoverageDisplay, RegionDisplay

rng = np.random.default_rng(0)
X, t = rng.uniform(0, 1, (4000, 1)), rng.normal(size=4000)
noise = np.c_[t, 0.5 * t**2] + 0.2 * rng.normal(size=(4000, 2))
Y = np.c_[12 * X, 3 * np.sin(5 * X)] + (0.4 + X) * noise

model = TransportRegressor(random_state=0).fit(X[:2000], Y[:2000])
model.calibrate(X[2000:3000], Y[2000:3000])
new = np.array([[0.1], [0.45], [0.85]])
box = np.diff(model.predict_interval(new, coverage=0.95)).prod((1, 2))
print(
    "area of each 90% region over the box's:", (model.predict_region(new).volume() / box).round(2)
)

_, (left, right) = plt.subplots(1, 2, figsize=(9, 3.8), width_ratios=[3, 2], layout="constrained")
RegionDisplay.from_estimator(model, new, ax=left)
is_near = (np.abs(X - new.T) < 0.008).any(1)
left.scatter(*Y[is_near].T, s=5, color="black")
left.set_title("90% regions, and rows with nearly those inputs")
CoverageDisplay.from_estimator(model, X[3000:], Y[3000:], ax=right)
plt.show()
