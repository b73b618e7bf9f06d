"""The builtins in which every format stores typed values."""

from typing import Any, TypeAlias

import numpy as np

State: TypeAlias = dict[str, Any]  # holds the user's parameters, and so anything
Stored: TypeAlias = Any  # read from a pickle


def make_record(keys: dict[str, str], kind: str, *parts: Stored) -> State:
    """`keys` lists the fields of each kind in one format."""
    return {"kind": kind} | dict(zip(keys[kind].split(), parts, strict=True))


def make_tensor_record(array: Stored) -> State:
    return {"kind": "tensor", "array": np.asarray(array)}
