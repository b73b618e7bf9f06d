"""Cannon's MBCn, as xsdba implements it, under three seeds."""

import sys
import time

import numpy as np
import xarray as xr
import xsdba

data = np.load(sys.argv[1])
TRACE = 0.05  # mm a day; rain below this counts as none, as in Cannon's own example


def make_series(rows, start, rng):
    rows = rows.copy()
    is_dry = rows[:, 0] < TRACE / 2
    rows[is_dry, 0] = rng.uniform(1e-6, TRACE / 2, is_dry.sum())  # breaks the ties
    days = xr.date_range(start, periods=len(rows), calendar="noleap", use_cftime=True)
    columns = {
        f"v{j}": xr.DataArray(column, {"time": days}, attrs={"units": "1"})
        for j, column in enumerate(rows.T)
    }
    return xsdba.stack_variables(xr.Dataset(columns))


def correct_bias(seed):
    rng = np.random.default_rng(seed)
    np.random.seed(seed)  # noqa: NPY002, since xsdba draws its rotations from there
    target, source = (make_series(data[key], "1981", rng) for key in ("target", "source"))
    model = xsdba.MBCn.train(
        target,
        source,
        base_kws={"nquantiles": 100, "group": "time"},
        adj_kws={"interp": "linear", "extrapolation": "constant"},
        n_iter=int(data["n_iter"]),
        n_escore=-1,
    )
    # xsdba adjusts a period as long as the one it trained on: take the first and the last.
    n_days, new = len(data["source"]), data["new"]
    kinds = {"v0": {"kind": "*"}}
    first, last = (
        model.adjust(
            make_series(part, "1981", rng),
            target,
            source,
            base_kws_vars=kinds,
            adj_kws={"interp": "linear"},
        )
        .transpose("time", "multivar")
        .to_numpy()
        for part in (new[:n_days], new[-n_days:])
    )
    moved = np.vstack([first, last[2 * n_days - len(new) :]])
    moved[moved[:, 0] < TRACE / 2, 0] = 0
    return moved


moved = [correct_bias(0), correct_bias(1)]  # these also warm up numba
start = time.perf_counter()
moved.append(correct_bias(2))
np.savez(sys.argv[2], moved=moved, seconds=time.perf_counter() - start)
