"""MartingaleLoss."""

import pytest
import torch
from sklearn.linear_model import Ridge
from torch import nn

from skot import worst_case_risk
from skot.nn import MartingaleLoss
from tests.robust.problems import REGIMES, make_regression_data

SQUARED, CROSS_ENTROPY = nn.MSELoss(reduction="none"), nn.CrossEntropyLoss(reduction="none")


def make_image_problem(device="cpu"):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = (
            nn.Conv2d(1, 3, 3),
            nn.BatchNorm2d(3),
            nn.ELU(),
            nn.Dropout(0.1),
            nn.Flatten(),
            nn.Linear(48, 4),
        )
        return (
            nn.Sequential(*layers).to(device),
            torch.rand(16, 1, 6, 6).round(decimals=1).to(device),
            (torch.arange(16) % 4).to(device),
        )


@pytest.mark.parametrize(("rho", "epsilon"), REGIMES)
def test_loss_of_a_linear_model_equals_the_closed_form(rho, epsilon):
    X, y = make_regression_data()
    ridge, module = Ridge().fit(X, y), nn.Linear(3, 1).double()
    module.weight.data[0], module.bias.data[0] = torch.tensor(ridge.coef_), ridge.intercept_
    actual = MartingaleLoss(SQUARED, rho, epsilon)(
        module, torch.tensor(X), torch.tensor(y[:, None])
    )
    assert actual.item() == pytest.approx(
        worst_case_risk(ridge, X, y, rho=rho, epsilon=epsilon), rel=1e-9
    )


@pytest.mark.parametrize("bounds", [None, (0, 1)])
@pytest.mark.parametrize(("rho", "epsilon"), REGIMES)
def test_perturbation_is_feasible_and_leaves_the_model_unchanged(rho, epsilon, bounds):
    model, x, y = make_image_problem()
    with torch.no_grad():
        inputs, weights = MartingaleLoss(CROSS_ENTROPY, rho, epsilon, bounds=bounds).perturb(
            model, x, y
        )
    moves = (inputs.unflatten(0, (-1, 16)) - x).flatten(2)
    assert weights @ moves.square().sum(2).flatten() <= rho * 1.0001
    assert moves.mean(0).norm(dim=1).max() <= epsilon + 1e-5
    if bounds:
        assert -1e-6 <= inputs.min() <= inputs.max() <= 1 + 1e-6
    assert all(part.training for part in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert model[1].num_batches_tracked == 0
    assert (
        weights @ CROSS_ENTROPY(model.eval()(inputs), y.repeat(len(moves)))
        > CROSS_ENTROPY(model(x), y).mean()
    )


@pytest.mark.parametrize("options", [{}, {"transport_penalty": 1.0}])
def test_loss_works_under_autocast_and_reads_no_values(options):
    robust_loss, (model, x, y) = (
        MartingaleLoss(CROSS_ENTROPY, 0.2, 0.6, bounds=(0, 1), **options),
        make_image_problem(),
    )
    expected = robust_loss(model.eval(), x, y).item()
    with torch.autocast("cpu", torch.bfloat16):
        loss = robust_loss(model, x, y)
    loss.backward()
    assert loss.item() == pytest.approx(expected, rel=0.03)
    assert model[0].weight.grad.abs().sum() > 0
    assert robust_loss(*make_image_problem("meta")).is_meta  # reading a meta tensor raises


def test_scalar_loss_raises_value_error():
    with pytest.raises(ValueError, match="reduction='none'"):
        MartingaleLoss(nn.CrossEntropyLoss(), 0.1, 0.1)(*make_image_problem())
