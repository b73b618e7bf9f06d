"""What the map and the columns need to know of each point besides its value."""

from typing import NamedTuple

from torch import Tensor


class ConditionBatch(NamedTuple):
    """Each point's conditions."""

    features: Tensor
    category: Tensor
    row_index: Tensor  # in the call

    def select_points(self, points: Tensor | slice) -> "ConditionBatch":
        return ConditionBatch(
            self.features[:, points], self.category[points], self.row_index[points]
        )
