import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse

from skot._table.equal_rows import find_distinct_rows, has_chance_duplicates


@pytest.mark.parametrize("container", [np.asarray, sparse.csr_array, sparse.csr_matrix])
@given(seed=st.integers(0, 10**6))
def test_distinct_rows_equal_numpys(container, seed):
    rng = np.random.default_rng(seed)
    table, weight = 1.0 * rng.integers(3, size=(40, 3)), rng.integers(3, size=40) + np.eye(40)[0]
    index, total = find_distinct_rows(weight, container(table[:, :2]), table[:, 2:])
    expected, group = np.unique(table[weight > 0], axis=0, return_inverse=True)
    order = np.lexsort(table[index].T[::-1])
    assert_array_equal(table[index[order]], expected)
    assert_allclose(total[order], np.bincount(group, weight[weight > 0]))


@pytest.mark.parametrize(("value_count", "expected"), [(5, True), (100, False)])
def test_only_few_combinations_give_chance_duplicates(value_count, expected):
    table = np.unique(np.random.default_rng(0).integers(value_count, size=(300, 4)), axis=0)
    assert has_chance_duplicates(np.arange(len(table)), table) == expected
