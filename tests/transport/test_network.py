from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from skot._training import iter_tensors
from skot.transport.brenier import conjugate
from skot.transport.brenier.minimax import compute_minimization_gaps
from skot.transport.brenier.parameters import Architecture, ICNNParameters, PotentialParametrization
from skot.transport.brenier.potential import STRONG_CONVEXITY, Potential

COORDINATE_SCALE = torch.ones(3, 1, dtype=torch.float64)
SHAPES = {
    "one": Architecture((7,), (2,), 0, False),
    "three": Architecture((6, 5, 4), (1, 3, 1), 0, False),
    "steered": Architecture((6, 5), (2, 3), 2, False),
}


@pytest.fixture(params=SHAPES)
def case(request):
    """A potential with random weights, and 40 points."""
    shape, rng = SHAPES[request.param], np.random.default_rng(0)
    parameters = ICNNParameters.initialize(shape, COORDINATE_SCALE, rng)
    for tensor in iter_tensors(parameters):
        tensor += torch.tensor(rng.normal(size=tensor.shape))
    G = PotentialParametrization(COORDINATE_SCALE).make_potential(parameters)
    return G.apply_conditions(
        torch.tensor(rng.normal(size=(shape.condition_count, 40)))
    ), torch.tensor(rng.normal(size=(3, 40)))


def test_convex_along_chords(case):
    G, u = case
    for t in (0.1, 0.5, 0.8):
        chord = (1 - t) * G.compute_value(u) + t * G.compute_value(3 * u.flip(1))
        assert (G.compute_value((1 - t) * u + 3 * t * u.flip(1)) < chord).all()


def test_derivatives_match_autograd(case):
    G, u = case
    u.requires_grad_()
    (gradient,) = torch.autograd.grad(G.compute_value(u).sum(), u, create_graph=True)
    rows = [torch.autograd.grad(gradient[j].sum(), u, retain_graph=True)[0] for j in range(3)]
    assert_allclose(G.compute_gradient(u.detach()), gradient.detach(), atol=1e-9)
    assert_allclose(G.compute_hessian(u.detach()), torch.stack(rows).permute(2, 0, 1), atol=1e-9)


def test_conjugate_inverts_the_gradient(case):
    G, u = case
    actual, unconverged_count = conjugate.solve_maximizers(
        G, G.compute_gradient(u), COORDINATE_SCALE, conjugate.ConjugateSolverOptions(1e-10, 8, 60)
    )
    assert unconverged_count == 0
    assert_allclose(actual.u, u, atol=1e-7)


def test_conjugate_finds_maximizers_at_kinks():
    rng, coordinate_scale = np.random.default_rng(0), torch.ones(16, 1, dtype=torch.float64)
    G = PotentialParametrization(coordinate_scale).make_potential(
        ICNNParameters.initialize(Architecture((32,), (2,), 0, False), coordinate_scale, rng)
    )
    (layer,) = G.layers
    creased = layer._replace(
        linear=1e5 * layer.linear, quadratic=0 * layer.quadratic, bias=1e5 * layer.bias
    )
    G, v = replace(G, layers=[creased], out=G.out / 1e4), torch.tensor(rng.normal(size=(16, 200)))
    actual, unconverged_count = conjugate.solve_maximizers(
        G, v, coordinate_scale, conjugate.ConjugateSolverOptions(1e-9, 8, 100)
    )
    assert unconverged_count == 0
    assert_allclose(G.compute_gradient(actual.u), v, atol=1e-8)


def test_minimization_gap_of_quadratics():
    rng = np.random.default_rng(0)
    A, B = (root @ root.T + np.eye(3) for root in rng.normal(size=(2, 3, 3)))
    identity, floor = Potential.make_identity(3, COORDINATE_SCALE), STRONG_CONVEXITY * np.eye(3)
    f, g = (replace(identity, curvature=torch.tensor(H - floor)) for H in (A, B))
    u = rng.normal(size=(50, 3))
    error = u @ (B - np.linalg.inv(A))  # ∇g − ∇f*
    expected = ((error @ A) * error).sum(1) / 2
    assert_allclose(
        compute_minimization_gaps(f, g, torch.tensor(u.T), COORDINATE_SCALE), expected, rtol=1e-6
    )
