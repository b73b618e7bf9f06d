"""The forms in which users hold a table of small whole numbers."""

import tempfile

import numpy as np
import pandas as pd
import polars as pl


def make_read_only_memmap(X):
    with tempfile.TemporaryFile() as file:
        X.tofile(file)
        return np.memmap(file, X.dtype, "r", shape=X.shape)


CONTAINERS = {
    "uint8": lambda X: X.astype(np.uint8),
    "int64": lambda X: X.astype(np.int64),
    "float32": lambda X: X.astype(np.float32),
    "list": lambda X: X.tolist(),
    "fortran": np.asfortranarray,
    "reversed": lambda X: X[::-1].copy()[::-1],
    "read-only memmap": make_read_only_memmap,
    "nullable": lambda X: pd.DataFrame(X).astype("Int64").add_prefix("x"),
    "polars": lambda X: pl.DataFrame(X, orient="row"),
}
