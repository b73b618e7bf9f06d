"""MartingaleLoss."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression, Ridge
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


@pytest.mark.parametrize(("rho", "epsilon"), [*REGIMES, (0.25, 0.5), (0.2, 2.0), (1e-6, 5e-4)])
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
    probabilities = 16 * weights.view(-1, 16, 1)
    assert torch.allclose(probabilities.sum(0), torch.ones(()))
    assert (probabilities * moves).sum(0).norm(dim=1).max() <= epsilon + 1e-5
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
    generator, (model, x, y) = torch.Generator().manual_seed(0), make_image_problem()
    robust_loss = MartingaleLoss(
        CROSS_ENTROPY, 0.2, 0.6, bounds=(0, 1), generator=generator, **options
    )
    expected = robust_loss(model.eval(), x, y).item()
    generator.manual_seed(0)
    with torch.autocast("cpu", torch.bfloat16):
        loss = robust_loss(model, x, y)
    loss.backward()
    assert loss.item() == pytest.approx(expected, rel=0.03)
    assert model[0].weight.grad.abs().sum() > 0
    assert robust_loss(*make_image_problem("meta")).is_meta  # reading a meta tensor raises


def test_scalar_loss_raises_value_error():
    with pytest.raises(ValueError, match="reduction='none'"):
        MartingaleLoss(nn.CrossEntropyLoss(), 0.1, 0.1)(*make_image_problem())


@pytest.mark.parametrize("ratio", [0, 0.5, 1, 1.2, 3, np.inf])
def test_logistic_loss_is_near_the_exact_worst_case(ratio):
    X, y = make_regression_data(500)
    labels = y > y.mean()
    reference, module = LogisticRegression().fit(X, labels), nn.Linear(3, 1)
    module.weight.data[0] = torch.tensor(reference.coef_[0])
    module.bias.data[0] = reference.intercept_[0]
    robust_loss = MartingaleLoss(nn.BCEWithLogitsLoss(reduction="none"), 0.04, 0.2 * ratio)
    actual = robust_loss(module, torch.tensor(X).float(), torch.tensor(labels[:, None]).float())
    expected = worst_case_risk(reference, X, labels, rho=0.04, epsilon=0.2 * ratio)
    assert 0.96 * expected < actual.item() < 1.0001 * expected


class OffsetLinear(nn.Linear):
    def forward(self, x, offset, *, mixing):
        return (super().forward(x) + offset["rows"]) @ mixing


def test_further_arguments_and_closures_stay_aligned():
    """`mixing` has as many rows as the batch, but is not aligned with it."""
    generator = torch.Generator().manual_seed(0)
    x, y, offset, mixing = torch.randn(4, 6, 6, generator=generator, dtype=torch.float64)
    model, mixing, y = OffsetLinear(6, 6).double(), mixing[:, :1], y[:, :1]
    residual = model(x, {"rows": offset}, mixing=mixing) - y
    norm = (model.weight.T @ mixing).norm()
    expected = residual.square().mean() + 0.2 * norm**2 + 2 * 0.3 * norm * residual.abs().mean()
    robust_loss = MartingaleLoss(SQUARED, 0.2, 0.3)
    for actual in (
        robust_loss(model, x, y, {"rows": offset}, mixing=mixing),
        robust_loss(lambda rows: model(rows, {"rows": offset}, mixing=mixing), x, y),
    ):
        assert actual.item() == pytest.approx(expected.item(), rel=1e-9)


def test_attack_through_a_function_leaves_batch_norm_unchanged():
    model, x, y = make_image_problem()
    MartingaleLoss(CROSS_ENTROPY, 0.2, 0.6).perturb(lambda rows: 2 * model(rows), x, y)
    assert model[1].num_batches_tracked == 0
    assert all(part.training for part in model.modules())


def test_float16_moves_confident_rows_as_float32_does():
    model, y = nn.Linear(2, 2, bias=False), torch.arange(8) % 2
    model.weight.data = 4 * torch.eye(2)
    x, robust_loss = 8 * torch.eye(2)[y], MartingaleLoss(CROSS_ENTROPY, 16, 4, n_steps=1)
    with torch.autocast("cpu", torch.float16):
        inputs, _ = robust_loss.perturb(model, x, y)
    assert torch.allclose(inputs, robust_loss.perturb(model, x, y)[0], atol=0.01)
    assert ((inputs - x).norm(dim=1) > 3.99).all()


class LastState(nn.LSTM):
    def forward(self, x):
        assert self.training or not x.requires_grad  # as cuDNN requires
        return super().forward(x)[0][:, -1]


@pytest.mark.parametrize("device", ["cpu"] + ["cuda"] * torch.cuda.is_available())
def test_recurrent_layers_are_attacked_without_dropout(device):
    model = LastState(3, 4, 2, batch_first=True, dropout=0.5).to(device).eval()
    x, y = torch.rand(5, 6, 3, device=device), torch.arange(5, device=device) % 4
    generator = torch.Generator()
    robust_loss = MartingaleLoss(CROSS_ENTROPY, 0.2, 0.6, generator=generator)
    results = []
    for _ in range(2):
        generator.manual_seed(0)
        results.append(robust_loss.perturb(model, x, y)[0])
    assert torch.allclose(*results)
    assert (model.training, model.dropout) == (False, 0.5)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@pytest.mark.parametrize("epsilon", [0, 0.6, np.inf])
def test_cuda_never_synchronizes(epsilon):
    robust_loss = MartingaleLoss(CROSS_ENTROPY, 0.2, epsilon, bounds=(np.zeros((6, 6)), 1)).cuda()
    problem = make_image_problem("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        with torch.autocast("cuda", torch.float16):
            loss = robust_loss(*problem)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert loss.isfinite()


def test_array_bounds_pin_columns_follow_the_device_and_ignore_nan():
    x, y = torch.rand(8, 3) * torch.tensor([1, 1, 0]), torch.arange(8) % 2
    x[0, 0], model = torch.nan, nn.Linear(3, 2)
    robust_loss = MartingaleLoss(CROSS_ENTROPY, 0.2, 0.6, bounds=(np.zeros(3), [1, 1, 0]))
    inputs, _ = robust_loss.perturb(lambda rows: model(rows.nan_to_num()), x, y)
    assert inputs.isnan().sum() == 1
    assert (inputs[:, 2] == 0).all()
    assert robust_loss.to("meta")(model.to("meta"), x.to("meta"), y.to("meta")).is_meta


@pytest.mark.parametrize("is_frozen", [False, True])
def test_model_without_an_input_gradient_is_refused(is_frozen):
    model, x, y = make_image_problem()
    model.requires_grad_(not is_frozen)
    with pytest.raises(ValueError, match="no gradient in x"):
        MartingaleLoss(CROSS_ENTROPY, 0.1, 0.1)(lambda rows: model(rows.detach()), x, y)
