"""The states of frames, and the variances that they imply."""

from typing import NamedTuple

import torch
from torch import Tensor


class FrameStates(NamedTuple):
    """One state for each frame. Every field is (batch, hypothesis, frame)."""

    source_index: Tensor  # the candidate whose codebook contains the state
    codeword_index: Tensor  # a row of `Spectra.codewords`
    scale_index: Tensor  # a row of the recording's `Spectra.scales`
    log_prior: Tensor  # conditional on the source
    log_importance_weight: Tensor  # log(prior / proposal), minus the source's `Proposal.log_evidence`


class Spectra(NamedTuple):
    """The two factors of a state's speech power."""

    codewords: Tensor  # (speaker * codeword, band)
    scales: Tensor  # (batch, 1, candidate * gain, band): the response at the EM estimate, times each gain

    def compute_variance(self, states: FrameStates, response: Tensor, noise: Tensor) -> Tensor:
        """Return V (batch, hypothesis, frame, band) for `states`.

        Args:
            states: (batch, hypothesis, frame).
            response: (batch, hypothesis or 1, band): level * channel, relative to the EM estimates.
            noise: (batch, hypothesis or 1, band): the noise power.
        """
        scales = self.scales * response.unsqueeze(2)
        batch_size, hypothesis_count, scale_count, band_count = scales.shape
        first_rows = torch.arange(0, batch_size * hypothesis_count * scale_count, scale_count, device=scales.device)
        scale_rows = states.scale_index + first_rows.view(batch_size, hypothesis_count, 1)
        frame_scales = torch.embedding(scales.view(-1, band_count), scale_rows)
        variance = torch.embedding(self.codewords, states.codeword_index)
        return torch.addcmul(noise.unsqueeze(2), variance, frame_scales, out=variance)
