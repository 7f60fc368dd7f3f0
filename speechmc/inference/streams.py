"""Counter-based random streams: one for each row of a batch, whatever the other rows and the padding are.

A number is a hash of the row's key, the count of earlier calls and the number's index along each axis. That takes
only integer tensor operations, so it gives the same numbers on every device, `torch.compile` traces it, and a CUDA
graph that captures a draw advances the stream on every replay.
"""

import math

import numpy as np
import torch
from torch import Tensor

from speechmc.inference.randomness import Randomness

_MAX_AXES = 8
_WEYL_INCREMENT = 0x9E3779B9 - 2**32  # the golden ratio; odd, so the counters have a period of 2**32 calls
_MULTIPLIERS = (0x7FEB352D, 0x846CA68B - 2**32)  # of C. Wellons's public-domain hash lowbias32
_UNIFORM_BITS = 23  # with a half-step offset, every value is an exact float32 inside (0, 1)
_KEY_STRIDE = 127  # samples; prime, so that it does not lock to a period of the audio


class RowRandomness(Randomness):
    """A `Randomness` with an independent stream for each row of a batch.

    The first axis of a draw is the row. Element `[row, i, j, ...]` depends only on `seed`, `keys[row]`, the number of
    earlier draws and `(i, j, ...)`, and not on the length of any axis. A draw whose first axis has another length is
    valid too, but belongs to no row, and neither does a draw from `generator`.

    Args:
        seed: Selects the streams of all rows.
        keys: (row,), int32: identifies each row's stream; see `compute_stream_keys`.
        dtype: The floating-point type of every sample.

    Attributes:
        keys: (row,): the keys, hashed with the seed.
        counters: (axis, 1): the position of the streams, which every draw advances in place.
    """

    def __init__(self, seed: int, keys: Tensor, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(seed, keys.device, dtype)
        words = np.random.SeedSequence(seed).generate_state(1 + _MAX_AXES).view(np.int32)
        state = torch.from_numpy(words).to(self.device, non_blocking=True)
        self.keys = _hash_in_place(keys ^ state[0])
        self.counters = state[1:, None].clone()  # (axis, 1)

    def select_rows(self, indices: Tensor) -> "RowRandomness":
        """Return the streams of the rows `indices`, which continue from their current position."""
        return self._replace_state(self.keys[indices], self.counters.clone())

    def clone(self) -> "RowRandomness":
        """Return a copy that makes the same draws, and shares no tensor with this one."""
        return self._replace_state(self.keys.clone(), self.counters.clone())

    def fork(self) -> "RowRandomness":
        """Return independent streams for the same rows. Sampling from them does not advance these."""
        return self._replace_state(self.keys, _hash_in_place(self.counters.add_(_WEYL_INCREMENT).clone()))

    def _replace_state(self, keys: Tensor, counters: Tensor) -> "RowRandomness":
        replaced = object.__new__(RowRandomness)  # Dynamo cannot trace `copy.copy`
        replaced.device = self.device
        replaced.dtype = self.dtype
        replaced.generator = self.generator
        replaced.keys = keys
        replaced.counters = counters
        return replaced

    def uniform(self, *shape: int) -> Tensor:
        """Sample uniforms of `shape` on the open interval (0, 1)."""
        return self._sample_symmetric(shape).mul_(0.5).add_(0.5)

    def normal(self, *shape: int) -> Tensor:
        """Sample standard normal values of `shape`, by inversion. They lie within 5.3 of zero."""
        return self._sample_symmetric(shape).erfinv_().mul_(math.sqrt(2))

    def _sample_symmetric(self, shape: tuple[int, ...]) -> Tensor:
        """Sample uniforms of `shape` on the open interval (-1, 1)."""
        counters = self.counters.add_(_WEYL_INCREMENT)[: max(1, len(shape))]
        indices = torch.arange(max((1, *shape)), dtype=torch.int32, device=self.device)
        axis_terms = _hash_in_place(indices ^ counters)  # (axis, index)
        if not shape:
            words = axis_terms[0, 0]
        elif shape[0] == len(self.keys):
            words = self.keys + axis_terms[0, 0]
        else:
            words = axis_terms[0, : shape[0]]
        for axis, length in enumerate(shape[1:], 1):
            words = words[..., None] + axis_terms[axis, :length]
        signed = _hash_in_place(words).bitwise_right_shift_(32 - _UNIFORM_BITS)
        return signed.to(self.dtype).add_(0.5).mul_(2.0 ** (1 - _UNIFORM_BITS))


def compute_stream_keys(audio: Tensor) -> Tensor:
    """Return an int32 key (row,) for each row of `audio` (row, sample), from its content alone.

    The key hashes whether the audio rises or falls between regularly spaced samples. It therefore ignores the level,
    an offset, trailing zeros and, but for rare near-ties, rounding errors.
    """
    samples = audio[:, ::_KEY_STRIDE]
    is_nonzero = samples != 0
    slopes = samples.diff(dim=1).sign().to(torch.int32).masked_fill_(~(is_nonzero[:, 1:] & is_nonzero[:, :-1]), 0)
    weights = _hash_in_place(torch.arange(1, samples.shape[1], dtype=torch.int32, device=audio.device))
    return (slopes * weights).sum(1, dtype=torch.int32)


def _hash_in_place(words: Tensor) -> Tensor:
    """Apply a bijection with near-perfect avalanche to int32 `words`. The masks make the shifts logical."""
    words ^= (words >> 16).bitwise_and_(0xFFFF)
    words *= _MULTIPLIERS[0]
    words ^= (words >> 15).bitwise_and_(0x1FFFF)
    words *= _MULTIPLIERS[1]
    words ^= (words >> 16).bitwise_and_(0xFFFF)
    return words
