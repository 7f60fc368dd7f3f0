"""Evaluating a function once for each distinct key, with fixed shapes.

`group_keys` counts the distinct keys on the device. The caller reads that count between two steps, and passes its
bucket to `evaluate_distinct` as the static size of the table.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# The capacities of a table, in 64ths of the number of items. Each is a separate capture and compilation.
_CAPACITY_FRACTIONS = (2, 3, 4, 6, 8, 11, 16, 25, 40, 64)


class KeyGroups(NamedTuple):
    """The items (batch, item), flattened and sorted so that the equal keys of a row are adjacent."""

    order: Tensor  # (batch * item,): flat item indices
    group_index: Tensor  # (batch * item,): of each item in `order`; ascending from zero
    group_count: Tensor  # (): of the whole batch

    def read_capacity(self) -> int:
        """Return the smallest capacity that holds all groups. This synchronizes with the host."""
        group_count = int(self.group_count)
        capacities = (len(self.order) * fraction // _CAPACITY_FRACTIONS[-1] for fraction in _CAPACITY_FRACTIONS)
        return next(capacity for capacity in capacities if capacity >= group_count)


def group_keys(keys: Tensor) -> KeyGroups:
    """Group the equal integers within each row of `keys` (batch, item)."""
    sorted_keys, order = keys.sort(dim=1, stable=True)
    row_start = torch.arange(0, keys.numel(), keys.shape[1], device=keys.device)[:, None]
    starts_group = F.pad(sorted_keys[:, 1:] != sorted_keys[:, :-1], (1, 0), value=True)
    group_index = starts_group.flatten().cumsum(0).sub_(1)
    return KeyGroups((order + row_start).flatten(), group_index, group_index[-1] + 1)


def evaluate_distinct(function: Callable[[Tensor], Tensor], groups: KeyGroups, capacity: int) -> Tensor:
    """Return `function` (batch * item, ...) of all items, from one call on `capacity` of them.

    Args:
        function: Maps flat item indices (count,) to values (count, ...). The items of a group must have equal values.
        groups: From `group_keys`.
        capacity: At least `groups.group_count`. The spare rows of the table repeat the last group.
    """
    table_groups = torch.arange(capacity, device=groups.order.device)
    last_positions = torch.searchsorted(groups.group_index, table_groups, right=True).sub_(1)
    table = function(groups.order.index_select(0, last_positions))
    table_rows = torch.empty_like(groups.order).scatter_(0, groups.order, groups.group_index)
    return table.index_select(0, table_rows)
