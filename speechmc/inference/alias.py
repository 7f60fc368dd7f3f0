"""Walker's alias method, which samples a categorical distribution in constant time."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.inference.randomness import Randomness

_COLUMN_MASS = 2**40  # probabilities are quantized to integers, so that the construction is exact


class AliasTables(NamedTuple):
    """The tables of transition matrices, flattened over (..., row, state)."""

    threshold: Tensor  # the probability that a column keeps its own state
    alias_offset: Tensor  # from a column's state to its alias
    log_transition: Tensor
    size: int  # the number of states

    def sample_transition(self, randomness: Randomness, row: Tensor) -> tuple[Tensor, Tensor]:
        """Return next states and their log probabilities, shaped as `row` (batch, ...): the flat table row."""
        position = randomness.uniform(*row.shape).flatten().mul_(self.size)
        row_start = row.flatten() * self.size
        state = position.long()
        table_index = row_start + state
        uses_alias = position.frac_() >= self.threshold.index_select(0, table_index)
        state += self.alias_offset.index_select(0, table_index).mul_(uses_alias)  # in place, unlike `where`
        log_transition = self.log_transition.index_select(0, row_start.add_(state))
        return state.view(row.shape), log_transition.view(row.shape)


def build_alias_tables(transition: Tensor) -> AliasTables:
    """Return the tables of the probabilities `transition` (..., row, state), in a fixed number of operations.

    This is the sweeping construction (Hübschle-Schneider and Sanders, 2019), by prefix sums. Columns with a deficit
    are filled in order from those with a surplus. A donor that overdraws is filled by the next donor.
    """
    size = transition.shape[-1]
    mass = (F.normalize(transition.double().flatten(0, -2), p=1) * (size * _COLUMN_MASS)).long()
    mass.scatter_add_(1, mass.argmax(1, keepdim=True), size * _COLUMN_MASS - mass.sum(1, keepdim=True))
    deficit = (_COLUMN_MASS - mass).clamp_min(0)
    total_deficit = deficit.cumsum(1)
    total_surplus = (mass - _COLUMN_MASS).clamp_min(0).cumsum(1)

    is_donor = mass > _COLUMN_MASS
    overdraft = total_deficit.gather(1, torch.searchsorted(total_deficit, total_surplus)) - total_surplus
    threshold = 1 - torch.where(is_donor, overdraft, deficit).double() / _COLUMN_MASS
    consumed_surplus = torch.where(is_donor, total_surplus, total_deficit - deficit)
    alias = torch.searchsorted(total_surplus, consumed_surplus, right=True)
    return AliasTables(
        threshold=threshold.float().flatten(),
        alias_offset=(alias - torch.arange(size, device=alias.device)).flatten(),
        log_transition=transition.log().flatten(),
        size=size,
    )
