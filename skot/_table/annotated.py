"""An AnnData as a table, without importing anndata."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from skot._arrays import UserData


@dataclass(frozen=True)
class AnnotatedMatrix:
    """The columns of a dense or sparse matrix, followed by some of its rows' annotations."""

    matrix: UserData
    columns: list[str]
    annotations: list[UserData]

    @classmethod
    def from_anndata(cls, data: UserData, conditions: UserData) -> Self:
        """Keep the columns of `obs` that `conditions` names."""
        names = list(map(str, data.var_names))
        keys = [] if conditions is None else np.atleast_1d(np.array(conditions, object)).tolist()
        keys = [
            key for key in keys if isinstance(key, str) and key in data.obs and key not in names
        ]
        matrix = data.to_memory().X if data.isbacked else data.X
        return cls(matrix, names + keys, [data.obs[key] for key in keys])

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[0], len(self.columns)


def is_anndata(data: UserData) -> bool:
    return all(hasattr(type(data), name) for name in ("X", "obs", "var_names"))
