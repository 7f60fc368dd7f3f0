"""The refiner: maps the sampler's posterior to the final mask, its variance, and speech and overlap probabilities.

The sampler assumes stationary noise, and speech that its codebooks cover. This network is trained to correct the
posterior where those assumptions fail.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from speechmc.dsp.bands import BAND_COUNT, make_gaussian_weights
from speechmc.networks.layers import Dense, TdnnLayer

_TDNN_OFFSETS = ((-1, 0, 1), (-2, 0, 2), (-4, 0, 4), (-8, 0, 8), (-32, -16, 0))
_CONTEXT_STRIDE = 4  # frames per column of the sub-band context
_CONTEXT_AVERAGE_COLUMNS = 32  # the length of its causal moving average
_CAUSAL_DILATION = 3  # in columns, of its causal convolution
LOOK_AHEAD = sum(offsets[-1] for offsets in _TDNN_OFFSETS) + 2 * _CONTEXT_STRIDE  # frames: 0.37 s

_WIDTH = 128
_FULL_BAND_CHANNELS = 4  # per band, from the full-band model to the sub-band model
_LOCAL_CHANNELS = 16
_CONTEXT_CHANNELS = 32
_MASK_BAND_COUNT = 1 + BAND_COUNT

# Indices on the last axis of `compute_features`; index 2 is the harmonic match.
_FEATURE_COUNT = 4
_MASK_LOGIT_INDEX = 0
_LOG_SNR_INDEX = 1
_LOG_POWER_INDEX = 3
_LOG_FEATURE_SCALE = 4  # divides the logarithmic features
_POWER_FLOOR = 1e-6  # relative to the mean power
_MIN_LOG_SNR = -4
_MAX_LOG_SNR = 14
_ENVELOPE_SMOOTHING_BANDS = 1.5
_MASK_SKIP_WEIGHT = 2  # of the mask logit feature in the output logits


class Posterior(NamedTuple):
    """The sampler's summary of a batch of blocks. Powers are relative to the block's mean power."""

    power: Tensor  # (batch, frame, 1 + band): of the noisy input, in the mask filterbank; zero in padding
    mask: Tensor  # (batch, frame, band): the posterior mean of the Wiener mask
    noise_power: Tensor  # (batch, band): the noise power
    passband: Tensor  # (batch, band): whether the band is in the recording's passband


class FullBandOutput(NamedTuple):
    """The output of `Refiner.run_full_band`."""

    mask: Tensor  # (batch, frame, 1 + band): a coarse estimate
    speech_logits: Tensor  # (batch, frame, 2): the log odds of speech, and of overlapped speech
    hidden: Tensor  # (batch, frame, 1 + band, channel): an input of the sub-band model


class RefinerOutput(NamedTuple):
    """A Gaussian posterior of each clean STFT bin, whose mean is `mask` times the noisy bin."""

    mask: Tensor  # (batch, frame, 1 + band)
    log_variance: Tensor  # (batch, frame, 1 + band): relative to the band's noisy power


def compute_features(posterior: Posterior) -> Tensor:
    """Return the network's input (batch, frame, 1 + band, feature), which is zero in padding."""
    passband = posterior.passband[:, None]
    log_power = (posterior.power + _POWER_FLOOR).log_()
    log_noise_power = (posterior.noise_power[:, None] + _POWER_FLOOR).log()
    log_snr = (log_power[..., 1:] - log_noise_power).clamp_(_MIN_LOG_SNR, _MAX_LOG_SNR).mul_(passband)
    mask_logit = posterior.mask.logit(1e-4).mul_(passband)

    # Positive where the harmonics of the sampled codewords coincide with those of the input.
    device = mask_logit.device
    smoothing = make_gaussian_weights(torch.arange(BAND_COUNT, device=device), _ENVELOPE_SMOOTHING_BANDS)
    highpass = torch.eye(BAND_COUNT, device=device) - smoothing
    harmonic_match = ((log_snr.clamp_min(-1) @ highpass) * (mask_logit @ highpass)).tanh_()

    band_features = (mask_logit / _LOG_FEATURE_SCALE, log_snr / _LOG_FEATURE_SCALE, harmonic_match)
    padded_features = [F.pad(feature, (1, 0)) for feature in band_features]  # zero in the rumble band
    features = torch.stack([*padded_features, log_power / _LOG_FEATURE_SCALE + 1], 3)
    is_nonsilent = posterior.power.amax(2) > 0
    return features.mul_(is_nonsilent[..., None, None])


class Refiner(nn.Module):
    """A full-band model, which suffices for speaker identification, followed by a sub-band model for the final mask.

    The sub-band model shares its weights across bands, and its inputs are a band's neighbours and history. It
    therefore generalizes to unseen noise types.
    """

    def __init__(self) -> None:
        super().__init__()
        # The full-band model.
        self.input_projection = Dense(3 * _MASK_BAND_COUNT, _WIDTH)
        self.layers = nn.ModuleList(TdnnLayer(_WIDTH, offsets) for offsets in _TDNN_OFFSETS)
        self.norm = nn.LayerNorm(_WIDTH)
        self.band_projection = Dense(_WIDTH, _FULL_BAND_CHANNELS * _MASK_BAND_COUNT)
        self.speech_head = nn.Linear(_WIDTH, 2)
        # The sub-band model. Kernels are (frame, band).
        self.local_conv = nn.Conv2d(_FEATURE_COUNT + _FULL_BAND_CHANNELS, _LOCAL_CHANNELS, kernel_size=3, padding=1)
        self.dilated_conv = nn.Conv2d(_LOCAL_CHANNELS, _LOCAL_CHANNELS, kernel_size=3, padding=2, dilation=2)
        self.downsampling_conv = nn.Conv2d(
            _LOCAL_CHANNELS,
            _CONTEXT_CHANNELS,
            kernel_size=(_CONTEXT_STRIDE, 3),
            stride=(_CONTEXT_STRIDE, 2),
            padding=(0, 1),
        )
        self.context_conv = nn.Conv2d(_CONTEXT_CHANNELS, _CONTEXT_CHANNELS, kernel_size=3, padding=1)
        self.causal_conv = nn.Conv2d(
            _CONTEXT_CHANNELS, _CONTEXT_CHANNELS, kernel_size=3, padding=(0, 2), dilation=(_CAUSAL_DILATION, 2)
        )
        self.average_projection = nn.Conv2d(_CONTEXT_CHANNELS, _CONTEXT_CHANNELS, kernel_size=1)
        self.upsampling_conv = nn.Conv2d(_CONTEXT_CHANNELS, 2 * _LOCAL_CHANNELS, kernel_size=1)
        self.mask_head = nn.Linear(_LOCAL_CHANNELS, 2)

    def forward(self, features: Tensor) -> RefinerOutput:
        """Run both models on `features` (batch, frame, 1 + band, feature), from `compute_features`."""
        return self.run_sub_band(features, self.run_full_band(features))

    def run_full_band(self, features: Tensor) -> FullBandOutput:
        """Run the full-band model on `features` (batch, frame, 1 + band, feature)."""
        frame_mask = _make_frame_mask(features)
        inputs = [features[..., index] for index in (_MASK_LOGIT_INDEX, _LOG_SNR_INDEX, _LOG_POWER_INDEX)]
        hidden = self.input_projection(torch.cat(inputs, 2))
        for layer in self.layers:
            hidden = layer(hidden, frame_mask)
        hidden = self.norm(hidden)
        band_hidden = self.band_projection(hidden).mul_(frame_mask).unflatten(2, (-1, _FULL_BAND_CHANNELS))
        mask = torch.add(band_hidden[..., 0], features[..., _MASK_LOGIT_INDEX], alpha=_MASK_SKIP_WEIGHT).sigmoid()
        return FullBandOutput(mask=mask, speech_logits=self.speech_head(hidden), hidden=band_hidden)

    def run_sub_band(self, features: Tensor, full_band: FullBandOutput) -> RefinerOutput:
        """Run the sub-band model on `features` (batch, frame, 1 + band, feature) and their `full_band` output."""
        frame_count = features.shape[1]
        inputs = F.pad(torch.cat([features, full_band.hidden], 3), (0, 0, 0, 0, 0, -frame_count % _CONTEXT_STRIDE))
        frame_mask = _make_frame_mask(inputs)[:, None]
        column_mask = F.max_pool2d(frame_mask, (_CONTEXT_STRIDE, 1))
        local = (self.local_conv(inputs.permute(0, 3, 1, 2)) * frame_mask).relu_()  # (batch, channel, frame, band)
        hidden = self.dilated_conv(local).permute(0, 2, 3, 1).unflatten(1, (-1, _CONTEXT_STRIDE))
        hidden = (hidden + self._compute_context(local, column_mask)).relu_().flatten(1, 2)
        logit_residual, log_variance_residual = self.mask_head(hidden)[:, :frame_count].unbind(3)

        logit = logit_residual + full_band.hidden[..., 0] + _MASK_SKIP_WEIGHT * features[..., _MASK_LOGIT_INDEX]
        mask = logit.sigmoid()
        # A Wiener mask m implies a variance of m (1 - m) times the modelled power; the network adds a correction.
        wiener_log_variance = (mask * (1 - mask) + 1e-4).detach().log()
        return RefinerOutput(mask, log_variance_residual + full_band.hidden[..., 1] + wiener_log_variance)

    def _compute_context(self, local: Tensor, column_mask: Tensor) -> Tensor:
        """Return each band's history (batch, column, 1, 1 + band, channel), computed on a downsampled grid."""
        context = self.downsampling_conv(local).relu_() * column_mask  # (batch, channel, column, band / 2)
        context = context + self.context_conv(context).relu_() * column_mask
        average = self.average_projection(_compute_moving_average(context, column_mask))
        context = context + (self.causal_conv(F.pad(context, (0, 0, 2 * _CAUSAL_DILATION, 0))) + average).relu_()
        # Sub-pixel upsampling: each position's channels are divided between two bands.
        upsampled = self.upsampling_conv(context).permute(0, 2, 3, 1).unflatten(3, (2, -1)).flatten(2, 3)
        return upsampled[:, :, None, :_MASK_BAND_COUNT]


def _compute_moving_average(context: Tensor, column_mask: Tensor) -> Tensor:
    """Return the causal moving average of `context` (batch, channel, column, band) over the unmasked columns."""
    _, channel_count, column_count, _ = context.shape
    column = torch.arange(column_count, device=context.device)
    is_in_window = (column[:, None] >= column) & (column[:, None] < column + _CONTEXT_AVERAGE_COLUMNS)
    weight = F.normalize(is_in_window * column_mask[:, :, :, 0], p=1, dim=2)  # (batch, column, column)
    average = weight @ context.permute(0, 2, 3, 1).flatten(2)
    return average.unflatten(2, (-1, channel_count)).permute(0, 3, 1, 2)


def _make_frame_mask(features: Tensor) -> Tensor:
    """Return a mask (batch, frame, 1) that is zero where `features` are padding, and one elsewhere."""
    return (features[..., _LOG_POWER_INDEX].abs().amax(2, keepdim=True) > 0).to(features.dtype)
