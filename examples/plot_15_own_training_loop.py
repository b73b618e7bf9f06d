"""
Robust training in your own loop
================================

``MartingaleLoss`` replaces the loss in an ordinary PyTorch loop. A small convolutional network
trained with it keeps more of its accuracy under attack.
"""

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn

from skot.nn import MartingaleLoss

digits = load_digits()
images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32)
labels = torch.tensor(digits.target)
loss_fn = nn.CrossEntropyLoss(reduction="none")


def train_network(rho):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Conv2d(1, 16, 3),
        nn.ELU(),
        nn.Conv2d(16, 32, 3, 2),
        nn.ELU(),
        nn.Flatten(),
        nn.Linear(128, 10),
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    robust_loss = MartingaleLoss(loss_fn, rho, epsilon=1.5 * rho**0.5, bounds=(0, 1))
    for batch in torch.randint(1300, (400, 64)):
        optimizer.zero_grad()
        robust_loss(model, images[batch], labels[batch]).backward()
        optimizer.step()
    return model


def measure_accuracy(model, radius):
    attack = MartingaleLoss(loss_fn, radius**2, radius, n_steps=20, bounds=(0, 1))
    attacked, _ = attack.perturb(model, images[1300:], labels[1300:])
    return (model(attacked).argmax(1) == labels[1300:]).float().mean().item()


radii = [0, 0.2, 0.4, 0.6, 0.8]
_, ax = plt.subplots(figsize=(5, 3.6), layout="constrained")
for name, rho in {"ERM": 0, "martingale DRO": 0.3}.items():
    network = train_network(rho)
    ax.plot(radii, [measure_accuracy(network, radius) for radius in radii], "o-", label=name)
ax.set(xlabel="L2 radius of the attack", ylabel="test accuracy")
ax.legend()
plt.show()
