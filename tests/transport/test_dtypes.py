"""A column comes out with the dtype and the kind of values that it went in with."""

import datetime
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from tests.transport.maps import draw_normal, fit_quickly

COUNT = np.random.default_rng(0).integers(0, 40, 60)
TIMES = pd.Timestamp("2024-03-01") + pd.to_timedelta(COUNT * 3607, "s")
GRADES = pa.DictionaryArray.from_arrays(COUNT % 3, ["low", "mid", "high"], ordered=True)
COLUMNS = {
    "uint8": COUNT.astype(np.uint8),
    "float32": np.float32(COUNT / 4),
    "bool": COUNT > 9,
    "nullable": pd.array([None, *COUNT[1:]], "Int16"),
    "nullable bool": pd.array([None, *(COUNT[1:] > 9)], "boolean"),
    "object bool": np.array([None, *(COUNT[1:] > 9).tolist()], object),
    "object int": np.array([pd.NA, *COUNT[1:].tolist()], object),
    "string": pd.array([None, *map(str, COUNT[1:] % 3)], "string"),
    "unused category": pd.Categorical(np.array(["a", "c"])[COUNT % 2], ["c", "b", "a"], True),
    "bool category": pd.Categorical(COUNT > 9),
    "large category": pd.Categorical(2**60 + COUNT % 3),
    "interval": pd.cut(COUNT, 3),
    "dictionary": pd.arrays.ArrowExtensionArray(GRADES),
    "time": TIMES.where(COUNT > 1),
    "zoned time": TIMES.tz_localize("Europe/Paris"),
    "date": TIMES.date,
    "duration": TIMES - TIMES[0],
    "arrow int": pd.array(COUNT, "int32[pyarrow]"),
    "empty": np.full(60, np.nan),
}


def list_values(column):
    return [None if pd.isna(value) else value for value in column.tolist()]


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.slow
def test_pandas_column_survives_the_identity_and_draws(name):
    table = pd.DataFrame({"x": draw_normal(60), "column": COLUMNS[name]})
    moved = fit_quickly(table, table).set_output(transform="pandas").transform(table)
    density = pickle.loads(pickle.dumps(fit_quickly(table).set_output(transform="pandas")))
    draws = density.sample(50, random_state=0)
    assert moved.dtypes.equals(table.dtypes)
    assert draws.dtypes.equals(table.dtypes)
    expected = list_values(table["column"])
    assert list_values(moved["column"]) == expected
    assert set(map(type, list_values(draws["column"]))) <= set(map(type, expected))


@pytest.mark.parametrize("is_arrow", [False, True])
def test_polars_and_arrow_schemas_are_kept(is_arrow):
    names = ["uint8", "float32", "nullable", "nullable bool", "string", "zoned time", "duration"]
    table = pl.from_pandas(pd.DataFrame({name: COLUMNS[name] for name in names})).with_columns(
        day=pl.Series(TIMES.date.tolist()),
        grade=pl.Series(GRADES.to_pylist(), dtype=pl.Enum(["low", "mid", "high", "unused"])),
    )
    X = table.to_arrow() if is_arrow else table
    draws = fit_quickly(X).set_output(transform="polars").sample(1, random_state=0)
    assert draws.schema == table.schema
    assert fit_quickly(X, X).set_output(transform="polars").transform(X)[1:].equals(table[1:])


def test_times_are_transported_like_numbers():
    days = np.random.default_rng(0).integers(0, 900, (2, 300))
    X, Z = (
        pd.DataFrame({"day": pd.to_datetime(part, unit="D"), "x": draw_normal(300, seed=k)})
        for k, part in enumerate([days[0], 2 * days[1] + 5000])
    )
    moved = fit_quickly(X, Z).set_output(transform="pandas").transform(X)["day"]
    assert (moved == moved.dt.normalize()).all()
    assert abs((moved - pd.to_datetime(2 * days[0] + 5000, unit="D")).dt.days).mean() < 60
    with pytest.raises(ValueError, match="expected a time"):
        fit_quickly(X, Z.assign(day=1.5))


def test_integers_widen_to_the_targets_values():
    X, Z = pd.DataFrame({"a": COUNT.astype(np.uint8)}), pd.DataFrame({"a": COUNT + 1000})
    moved = fit_quickly(X, Z).set_output(transform="pandas").transform(X)
    assert_array_equal(moved, Z)


def test_draws_keep_a_columns_decimals():
    X = np.exp(draw_normal(200, 2) + 4)
    X[:, 0] = X[:, 0].round(2)
    draws = fit_quickly(X).sample(200, random_state=0)
    assert (draws == draws.round(2)).mean(0).tolist() == [1, 0]


@pytest.mark.parametrize(
    "condition",
    [TIMES.tz_localize("Asia/Tokyo"), TIMES.date, pd.cut(COUNT, 2), np.uint8(COUNT), COUNT > 9],
    ids=lambda condition: str(condition.dtype)[:9],
)
def test_drawn_conditions_are_the_tables_own(condition):
    table = pd.DataFrame({"x": draw_normal(60), "when": condition})
    density = fit_quickly(table, conditions=["when"]).set_output(transform="pandas")
    draws = density.sample(30, random_state=0)
    assert draws.dtypes.equals(table.dtypes)
    assert set(draws["when"]) <= set(table["when"])
    assert not isinstance(draws["when"][0], datetime.datetime) or draws["when"].dt.tz


def test_torch_module_orders_numeric_categories_by_value():
    month = np.arange(240) % 12 + 1
    X = pd.DataFrame({"x": month + draw_normal(240), "month": pd.Categorical(month)})
    transport = fit_quickly(X, conditions=["month"], keep_conditions=False)
    module = transport.to_torch()
    assert module.labels == {1: list(range(1, 13))}
    assert_allclose(module(torch.tensor(np.c_[X["x"], month - 1])), transport.transform(X))
