"""The band axis of the proposal, whose cost is proportional to its length.

The proposal keeps the low separation bands, which resolve harmonics, and averages groups of the higher ones. The
likelihood uses all bands, so pooling affects only the variance of the filter.
"""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.particles.spectra import get_separation_filterbank

_RESOLVED_BAND_COUNT = 128  # up to 2 kHz
_GROUP_COUNT = 16
POOLED_BAND_COUNT = _RESOLVED_BAND_COUNT + _GROUP_COUNT


@lru_cache(maxsize=8)
def get_band_groups(device: torch.device) -> Tensor:
    """Return the cached indicator matrix (band, pooled band). A product with it sums over each group."""
    band_count = len(get_separation_filterbank(torch.device("cpu")).centre_frequencies)
    high_band_count = band_count - _RESOLVED_BAND_COUNT
    high_group_index = _RESOLVED_BAND_COUNT + torch.arange(high_band_count) * _GROUP_COUNT // high_band_count
    group_index = torch.cat([torch.arange(_RESOLVED_BAND_COUNT), high_group_index])
    return F.one_hot(group_index, POOLED_BAND_COUNT).float().to(device)


def pool_bands(values: Tensor) -> Tensor:
    """Return the mean (..., pooled band) of `values` (..., band) over each group."""
    groups = get_band_groups(values.device)
    return values @ (groups / groups.sum(0))
