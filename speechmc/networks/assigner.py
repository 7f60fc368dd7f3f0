"""The assigner: maps the particle filter's two output masks to one mask per speaker.

The filter separates each frame well. But when the recording session differs from that of the enrollment, its two
chains often permute the speakers, or individual harmonics.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from speechmc.networks.layers import TdnnLayer

REGION_COUNT = 12  # frequency regions, which are assigned separately
FEATURE_COUNT = 12 + 2 * REGION_COUNT  # per output and frame; `particles.adapted.assignment` computes them
LOW_BAND_COUNT = 80  # up to 1.25 kHz, where most of the power is and the bands resolve each harmonic
_WIDTH = 32
_TDNN_DILATIONS = (1, 2, 4, 8, 16, 1)
_CONV_INPUT_CHANNELS = 6  # two assigned masks, two filter masks, the level and the band position
_CONV_CHANNELS = 16
_CONV_DILATIONS = ((1, 2), (2, 1), (4, 6), (8, 1), (1, 1))  # (frame, band)
_DROPOUT = 0.15
_POWER_GAIN = 1e3  # the level input is compressed logarithmically from 30 dB below the mean power
_MASK_MARGIN = 0.02  # keeps a mask away from 0 and 1, so that its logit is finite


class Assigner(nn.Module):
    """Assigns each region of each output to the same speaker, the other or neither; then corrects the low bands."""

    def __init__(self) -> None:
        super().__init__()
        self.input_projection = nn.Linear(2 * FEATURE_COUNT, _WIDTH)
        self.layers = nn.ModuleList(TdnnLayer(_WIDTH, (-dilation, 0, dilation)) for dilation in _TDNN_DILATIONS)
        self.norm = nn.LayerNorm(_WIDTH)
        self.assignment_head = nn.Linear(2 * _WIDTH, 2 * REGION_COUNT)
        self.input_conv = nn.Conv2d(_CONV_INPUT_CHANNELS, _CONV_CHANNELS, kernel_size=3, padding=1)
        self.context_projection = nn.Linear(2 * _WIDTH, _CONV_CHANNELS)
        self.residual_convs = nn.ModuleList(
            nn.Conv2d(_CONV_CHANNELS, _CONV_CHANNELS, kernel_size=3, padding=dilation, dilation=dilation)
            for dilation in _CONV_DILATIONS
        )
        self.correction_head = nn.Linear(_CONV_CHANNELS, 2)

    def forward(
        self, masks: Tensor, power: Tensor, features: Tensor, frame_mask: Tensor, region_weights: Tensor
    ) -> Tensor:
        """Return each speaker's mask (batch, 2, frame, band).

        Args:
            masks: (batch, 2, frame, band): the filter's outputs.
            power: (batch, frame, band): the mixture's power, at any scale.
            features: (batch, 2, frame, FEATURE_COUNT).
            frame_mask: (batch, frame): zero in padding.
            region_weights: (region, band): interpolation weights.
        """
        hidden = self._encode_features(features, frame_mask)
        logits = self.assignment_head(hidden).unflatten(3, (2, REGION_COUNT))
        logits = F.pad(logits, (0, 0, 0, 1)).float()  # the third class, neither speaker, has logit zero
        same_weight, other_weight = (logits.softmax(3)[..., :2, :] @ region_weights).unbind(3)
        assigned_masks = masks * same_weight + (masks * other_weight).flip(1)
        low_band_masks = self._correct_low_bands(
            assigned_masks=assigned_masks[..., :LOW_BAND_COUNT],
            filter_masks=masks[..., :LOW_BAND_COUNT],
            power=power[..., :LOW_BAND_COUNT],
            context=hidden[:, 0],
            frame_mask=frame_mask,
        )
        return torch.cat([low_band_masks, assigned_masks[..., LOW_BAND_COUNT:]], 3)

    def _encode_features(self, features: Tensor, frame_mask: Tensor) -> Tensor:
        """Return hidden states (batch, 2, frame, 2 * width). The two outputs share the weights."""
        features = _append_other_output(F.dropout(features, _DROPOUT, self.training))
        hidden = self.input_projection(features).flatten(0, 1)
        output_mask = frame_mask.repeat_interleave(2, 0)[..., None]
        for layer in self.layers:
            hidden = layer(hidden, output_mask)
        return _append_other_output(self.norm(hidden).unflatten(0, (-1, 2)))

    def _correct_low_bands(
        self, assigned_masks: Tensor, filter_masks: Tensor, power: Tensor, context: Tensor, frame_mask: Tensor
    ) -> Tensor:
        """Return `assigned_masks` (batch, 2, frame, LOW_BAND_COUNT) with a correction added to their logits."""
        mean_power = (power.mean(2) * frame_mask).sum(1) / (frame_mask.sum(1) + 1e-6) + 1e-20
        level = (_POWER_GAIN * power / mean_power[:, None, None]).log1p()[:, None] / 3 - 1
        band_position = torch.linspace(-1, 1, LOW_BAND_COUNT, device=power.device).expand_as(level)
        conv_mask = frame_mask[:, None, :, None]
        hidden = torch.cat([2 * assigned_masks - 1, 2 * filter_masks - 1, level, band_position], 1) * conv_mask
        hidden = self.input_conv(hidden.contiguous(memory_format=torch.channels_last))
        hidden = hidden + self.context_projection(context).mT[..., None]
        conv_mask = conv_mask.to(hidden.dtype)
        for conv in self.residual_convs:
            hidden = hidden + conv(hidden.relu() * conv_mask)
        correction = self.correction_head(hidden.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        logits = (_MASK_MARGIN + (1 - 2 * _MASK_MARGIN) * assigned_masks).logit()
        return (logits + correction).sigmoid()


def _append_other_output(values: Tensor) -> Tensor:
    """Concatenate each output's channels in `values` (batch, 2, frame, channel) with those of the other output."""
    return torch.cat([values, values.flip(1)], 3)
