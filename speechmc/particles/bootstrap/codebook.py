"""The paper's speaker model: an LBG codebook of MFCCs and its transition matrix, with the speaker's median pitch."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.config.filters import PaperFilter
from speechmc.dsp import cepstrum
from speechmc.dsp.pitch import compute_salience
from speechmc.errors import AudioError
from speechmc.inference.clustering import run_lbg
from speechmc.particles.spectra import MEL_COUNT, compute_band_magnitude, compute_enrollment_power, get_envelope_basis

_VOICED_QUANTILE = 0.7  # frames whose pitch salience is above this quantile determine the median pitch


class Codebook(NamedTuple):
    """The model of one speaker. The fields may have leading batch axes."""

    cepstra: Tensor  # (codeword, coefficient)
    transition: Tensor  # (codeword + 1, codeword): each row sums to one; the last is the initial distribution
    median_pitch: Tensor  # (1,): an index into `dsp.pitch.get_pitch_grid()`


def fit_codebook(
    speech: Tensor, codeword_count: int = PaperFilter.codewords, coefficient_count: int = PaperFilter.coefficients
) -> Codebook:
    """Fit the model of one speaker.

    Args:
        speech: (sample,): mono at 16 kHz, at any level.
        codeword_count: The size of the codebook.
        coefficient_count: The number of MFCCs per codeword.
    """
    if speech.ndim != 1:
        raise AudioError(f"speech must have the shape (sample,), got {tuple(speech.shape)}")
    if not speech.std() > 0:
        raise AudioError("speech must be finite and not constant")
    basis = get_envelope_basis(MEL_COUNT, speech.device)
    power = compute_enrollment_power(speech.float())
    mel_power = compute_band_magnitude(power).square() @ basis.T / basis.sum(1)
    cepstra = cepstrum.compute_mfcc(mel_power, coefficient_count)
    cepstra[:, 0] = 0  # the gains of equation 12 supply the level
    centroids, labels = run_lbg(cepstra, cepstra.new_ones(len(cepstra)), codeword_count)

    membership = F.one_hot(labels, codeword_count).float()
    codeword_prior = membership.mean(0, keepdim=True) + 1e-6
    transition_counts = membership[:-1].T @ membership[1:] + codeword_prior
    transition = F.normalize(torch.cat([transition_counts, codeword_prior]), p=1, dim=1)

    salience, pitch = compute_salience(power.sqrt()).max(1)
    median_pitch = pitch[salience >= salience.quantile(_VOICED_QUANTILE)].median()
    return Codebook(cepstra=centroids, transition=transition, median_pitch=median_pitch[None])
