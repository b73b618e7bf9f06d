"""The stages of a fit, each by itself."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from skot._gaussian import Covariances, choose_shrinkage, compute_gaussian_map, shrink_covariances
from skot._table.duplicates import canonicalize_sample
from skot._table.layout import Layout
from skot._table.sample import Sample
from skot.transport.brenier.batches import iter_stratified_rows
from skot.transport.brenier.checkpoints import Checkpoint, EarlyStopping, SemiDualTerms
from skot.transport.brenier.problem import LatentSample
from skot.transport.conditions.pairing import pair_samples
from tests.transport.maps import draw_normal


def compute_shrunk_map(X, Z):
    parts = slice(None), slice(0, None, 2), slice(1, None, 2)
    whole, *halves = (Covariances(np.cov(X[part].T), np.cov(Z[part].T)) for part in parts)
    P = compute_gaussian_map(*shrink_covariances(whole, choose_shrinkage(whole, *halves), whole)).P
    return P @ P.T


def test_shrinkage_removes_noise_and_keeps_a_clear_difference():
    assert_allclose(compute_shrunk_map(*draw_normal(2, 60, 30)), np.eye(30), atol=0.01)
    truth = np.array([[2, 0.5], [0.5, 0.4]])
    assert_allclose(
        compute_shrunk_map(draw_normal(5000, 2), draw_normal(5000, 2, seed=1) @ truth),
        truth,
        atol=0.05,
    )


def make_sample(codes, seed=0):
    return Sample.from_arrays(
        draw_normal(len(codes), 1, seed=seed), np.c_[codes] * 1.0, np.ones(len(codes))
    ).normalize_weights()


def compute_category_weights(side):
    return np.bincount(side.conditions[:, 0].astype(int), side.weight)


LAYOUT = Layout(2, None, [1], [["a", "b", "c"]])


def test_reference_is_broadcast_to_each_category():
    reference = make_sample([0] * 7, 1)._replace(validation=np.arange(7) < 2)
    paired = pair_samples(make_sample([0, 0, 0, 1, 2, 2]), reference, [0], LAYOUT)
    assert_allclose(compute_category_weights(paired.target), [1 / 2, 1 / 6, 1 / 3])
    for code in range(3):
        broadcast_conditions = paired.target.take(paired.target.conditions[:, 0] == code)
        assert_allclose(broadcast_conditions.values, reference.values)
        assert (broadcast_conditions.validation == reference.validation).all()


def test_varied_samples_are_weighted_to_their_overlap():
    paired = pair_samples(make_sample([0, 0, 0, 1]), make_sample([0, 1, 1, 2], 1), [], LAYOUT)
    assert paired.layout.levels == [["a", "b"]]
    overlap = np.array([0.75 * (1 / 3) / (0.75 + 1 / 3), 0.25 * (2 / 3) / (0.25 + 2 / 3)])
    assert_allclose(
        [compute_category_weights(paired.source), compute_category_weights(paired.target)],
        [overlap / overlap.sum()] * 2,
    )


def test_controls_are_broadcast_and_keep_their_category():
    paired = pair_samples(make_sample([0] * 5), make_sample([1, 2, 2, 2], 1), [], LAYOUT)
    assert paired.pairing.source_is_broadcast
    assert_allclose(
        [compute_category_weights(paired.source), compute_category_weights(paired.target)],
        [[1 / 3, 1 / 6, 1 / 2]] * 2,
    )


@pytest.mark.parametrize("scale", [1, 1e-7])
def test_size_counts_repeats(scale):
    counts = np.random.default_rng(0).poisson(1.5, (3000, 1)) * 1.0
    heavy = np.r_[draw_normal(700, 2), np.zeros((300, 2))]
    for values in counts, heavy:
        rows = Sample.from_arrays(values, values[:, :0], np.full(len(values), scale))
        assert canonicalize_sample(rows).size == pytest.approx(len(values))


def make_checkpoint(loss, n_steps, noise=0.0):
    return Checkpoint(
        [] if n_steps else None,
        n_steps,
        SemiDualTerms(loss + noise * draw_normal(100), np.zeros(100)),
        loss,
    )


def make_early_stopping():
    return EarlyStopping(make_checkpoint(0.0, 0), SemiDualTerms(*np.full((2, 100), 0.01)))


@pytest.mark.parametrize(("noise", "expected_steps"), [(0.1, 2), (100, 0)])
def test_best_checkpoint_is_kept_unless_its_gain_is_noise(noise, expected_steps):
    early_stopping = make_early_stopping()
    for step_count, loss in enumerate([-0.5, -1, -0.99], 1):
        early_stopping.record_checkpoint(make_checkpoint(loss, step_count, noise))
    assert early_stopping.select_checkpoint().n_steps == expected_steps


def test_training_stops_on_a_rising_loss_but_not_on_a_falling_one():
    def should_stop(losses):
        early_stopping = make_early_stopping()
        return any(early_stopping.record_checkpoint(make_checkpoint(loss, 1)) for loss in losses)

    assert should_stop(np.linspace(-1, -0.5, 15))
    assert not should_stop(np.linspace(-0.5, -1, 15))
    assert not should_stop([-1, 0, 0, 0, *np.linspace(-0.5, -2, 11)])


def test_stratified_batches_are_unbiased_and_far_less_noisy():
    values, weight = draw_normal(5000, 2), np.random.default_rng(1).uniform(size=5000)
    weight *= 1 + 2 * (values[:, 0] > 0)
    points = LatentSample(
        torch.tensor(values), torch.zeros(5000, dtype=int), torch.zeros(1, 0).double(), weight
    )
    draws = iter_stratified_rows(points, 128, np.random.default_rng(0))
    means = np.array([values[next(draws)[0]].mean(0) for _ in range(2000)])
    assert_allclose(means.mean(0), np.average(values, 0, weight), atol=0.01)
    assert means.std(0).max() < 0.3 / np.sqrt(128)
