"""xsdba's MBCn with 40 rotations on any two samples of equal size, with their ties jittered."""

import sys
import time

import numpy as np
import xarray as xr
import xsdba

data, rng = np.load(sys.argv[1]), np.random.default_rng(0)
np.random.seed(0)  # noqa: NPY002, since xsdba draws its rotations from there
std, row_count = data["target"].std(0) + 1e-9, len(data["source"])


def make_series(rows):
    rows = np.resize(rows, (row_count, rows.shape[1]))  # xsdba needs periods of one length
    days = xr.date_range("1981", periods=row_count, calendar="noleap", use_cftime=True)
    columns = {
        f"v{j:04}": xr.DataArray(column, {"time": days}, attrs={"units": "1"})
        for j, column in enumerate((rows + 1e-6 * std * rng.normal(size=rows.shape)).T)
    }
    return xsdba.stack_variables(xr.Dataset(columns))


def map_rows(rotation_count):
    source, target, new = (make_series(data[key]) for key in ("source", "target", "new"))
    options = {"interp": "linear", "extrapolation": "constant"}
    base = {"nquantiles": 100, "group": "time"}
    model = xsdba.MBCn.train(
        target, source, base_kws=base, adj_kws=options, n_iter=rotation_count, n_escore=-1
    )
    moved = model.adjust(new, target, source, adj_kws=options).transpose("time", "multivar")
    # The samples share no trend, so give each column the target's values in MBCn's ranks.
    ranks = moved.to_numpy().argsort(0).argsort(0)
    return np.take_along_axis(np.sort(data["target"], 0), ranks, 0)[: len(data["new"])]


map_rows(2)  # warms up numba
start = time.perf_counter()
np.savez(sys.argv[2], moved=map_rows(40), seconds=time.perf_counter() - start)
