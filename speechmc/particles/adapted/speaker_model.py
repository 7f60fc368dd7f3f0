"""The speaker model of the adapted filter: codewords, pitches, gains and their dynamics.

A codeword is three envelopes, one for each *excitation*: a sharp harmonic comb, a wide comb and noise. Each envelope
is stored as MFCCs and a full-resolution correction. A *state* is a codeword at one pitch.
"""

from functools import lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.dsp.pitch import make_harmonic_combs
from speechmc.particles.spectra import get_separation_filterbank

EXCITATION_COUNT = 3
_COMB_JITTERS = (0.004, 0.02)  # the relative pitch variation of the sharp and the wide comb


class SpeakerModel(NamedTuple):
    """Fields may have any leading axes, such as (speaker,) or (batch, chain)."""

    cepstra: Tensor  # (codeword, excitation, coefficient)
    log_correction: Tensor  # (codeword, excitation, band): the logarithm of a factor on the envelopes
    log_prior: Tensor  # (pitch, codeword)
    codeword_transition: Tensor  # (previous codeword, codeword): the transition probability divided by the marginal
    pitch_transition: Tensor  # (previous pitch, pitch): likewise
    gain_mean: Tensor  # (codeword,): of the log gain
    gain_variance: Tensor  # (codeword,): of the log gain
    gain_step: Tensor  # (1,): the mean absolute change of the log gain per frame
    prototype_weights: Tensor  # (prototype, codeword): a prototype is a weighted mean of a cluster of codewords


# The array names in a library, in `SpeakerModel` field order.
STORED_NAMES = (
    "cepstra",
    "correction",
    "log_prior",
    "codeword_move",
    "pitch_move",
    "gain_mean",
    "gain_variance",
    "gain_step",
    "scouts",
)


@lru_cache(maxsize=8)
def get_excitations(device: torch.device) -> Tensor:
    """Return the cached magnitudes (pitch, excitation, band). The last pitch is unvoiced, and its combs are zero."""
    bin_to_band = get_separation_filterbank(torch.device("cpu")).bin_to_band
    combs = torch.stack([make_harmonic_combs(jitter) @ bin_to_band for jitter in _COMB_JITTERS], 1).sqrt()
    with_unvoiced = F.pad(combs, (0, 0, 0, 0, 0, 1))
    with_noise = F.pad(with_unvoiced, (0, 0, 0, 1), value=1.0)
    return with_noise.to(device)
