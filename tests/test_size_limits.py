import sys

import pytest

from tests.subprocesses import run_python


@pytest.mark.skipif(sys.platform != "linux", reason="caps the address space through /proc")
@pytest.mark.slow
def test_every_limit_refuses_before_a_large_allocation():
    messages = run_python("""
        import resource
        import numpy as np
        from scipy import sparse
        from skot import ICNNTransport, PerturbedMartingaleDRO, worst_case_distribution

        wide, y = sparse.eye(20_000, format="csr"), np.arange(20_000.0)
        fitted = PerturbedMartingaleDRO(epsilon=0).fit(wide, y)
        named = np.array([[0.0, str(k)] for k in range(20_000)], object)
        with open("/proc/self/statm") as file:
            cap = int(file.read().split()[0]) * resource.getpagesize() + 200 * 2**20
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        for call in [
            lambda: ICNNTransport().fit(np.ones((5, 100_000))),
            lambda: ICNNTransport(conditions=[1]).fit(named),
            lambda: PerturbedMartingaleDRO(solver="cvxpy").fit(wide, y),
            lambda: PerturbedMartingaleDRO(cost_matrix=np.full(20_000, np.inf)).fit(wide, y),
            lambda: worst_case_distribution(fitted, wide, y, rho=1, epsilon=1),
        ]:
            try:
                call()
            except ValueError as error:
                print(error)
    """).splitlines()
    limits = ["30,000", "500", "50,000 rows", "8000", "100,000,000"]
    assert [limit for limit, message in zip(limits, messages) if limit in message] == limits
