"""An optional pretrained speaker encoder as an additional score, calibrated on the enrollment speech."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.audio.find import find_speaker_files
from speechmc.audio.read import read_audio
from speechmc.data import DEMO_CORPUS_DIRECTORY
from speechmc.dsp.resample import resample
from speechmc.dsp.steps import STEP_SAMPLES
from speechmc.dsp.stft import RATE
from speechmc.errors import SettingsError
from speechmc.inference.randomness import Randomness
from speechmc.library import Library, ModelSpec
from speechmc.library.speaker import Arrays

_INPUT_RMS = 0.05  # of the waveforms passed to an encoder, where full scale is 1

# Sliding windows over a block.
_WINDOW_SAMPLES = 6 * STEP_SAMPLES
_HOP_SAMPLES = 3 * STEP_SAMPLES
_MIN_WINDOW_SAMPLES = 2 * STEP_SAMPLES
_MAX_SINGLE_WINDOW_SAMPLES = 10 * STEP_SAMPLES  # a block up to this length is encoded as one window
_WINDOW_CENTRE_WEIGHT = 1.2  # a window's weight falls linearly from this, by 1 at its edges

# Enrollment. A probe is a short excerpt with spectral tilt and noise, which stands in for a test recording.
_SEGMENT_SAMPLES = 3 * RATE
_MAX_SEGMENT_COUNT = 16
_PROBE_COUNT = 4
_PROBE_SAMPLES = 2 * RATE
_PROBE_NOISE_STD = 0.3  # about 10 dB SNR
_MAX_PROBE_TILT = 0.7  # the coefficient of a first-order FIR filter

# A library below `_MIN_GALLERY_SIZE` is extended by a cohort: the bundled speakers, speed-perturbed.
_MIN_GALLERY_SIZE = 12
_COHORT_SPEEDS = (0.84, 0.92, 1.09, 1.19)
_COHORT_FILE_COUNT = 3  # per speaker
_COHORT_SAMPLES = 3 * _SEGMENT_SAMPLES

# The separation of target from nontarget cosines, in nontarget standard deviations, sets the encoder's weight.
_ZERO_WEIGHT_SEPARATION = 1.5
_FULL_WEIGHT_SEPARATION = 3.5
_MIN_COSINE_MARGIN = 0.05  # bounds the scale of the scores of an uninformative encoder


class Encoder(NamedTuple):
    """A pretrained speaker encoder."""

    embed: Callable[[Tensor], Tensor]  # from waveforms (batch, sample) at 16 kHz to (batch, dimension)
    key: str | None  # of its models in the library; None for a callable, which has no stable identity

    def __call__(self, waveforms: Tensor) -> Tensor:
        """Return unit-norm embeddings (batch, dimension) of `waveforms` (batch, sample) with unit mean power.

        An embedding holds NaN if the encoder's output is not finite, which is common for digital silence.
        """
        output = self.embed(_INPUT_RMS * waveforms)
        embeddings = torch.as_tensor(output).to(waveforms.device, torch.float32)
        if embeddings.ndim != 2 or len(embeddings) != len(waveforms):
            raise SettingsError(
                f"an encoder must return (batch, dimension), got {tuple(embeddings.shape)}"
                f" for waveforms of shape {tuple(waveforms.shape)}"
            )
        return F.normalize(embeddings)


class _Window(NamedTuple):
    row: int
    index_in_row: int
    start: int  # sample offset


class Gallery(NamedTuple):
    """An encoder's centroids. The *model* axis holds the enrolled speakers followed by any cohort."""

    centre: Tensor  # (dimension,): the mean that is subtracted from all embeddings
    centroids: Tensor  # (model, dimension): centred, with unit norm
    nontarget_cosine: float  # the mean cosine of a probe with another speaker's centroid
    target_cosine: float  # the same with its own speaker's centroid
    encoder_weight: float  # from 0 to 1, by how well the encoder discriminates these speakers
    cohort_fraction: float  # of the model axis

    def compute_scores(self, embeddings: Tensor) -> Tensor:
        """Score sums of centred `embeddings` (..., dimension): (..., model), about 1 for targets and 0 for others."""
        cosines = F.normalize(embeddings, dim=-1) @ self.centroids.T
        margin = max(self.target_cosine - self.nontarget_cosine, _MIN_COSINE_MARGIN)
        return (cosines - self.nontarget_cosine) / margin


def validate_encoder(encoder: Encoder, name: str) -> None:
    """Raise `SettingsError`, naming `name`, unless `encoder` maps test signals to distinct vectors of one size."""
    dimensions = []
    for length in (_MIN_WINDOW_SAMPLES, _WINDOW_SAMPLES):
        waveforms = Randomness(0, torch.device("cpu")).normal(2, length)
        waveforms[1] *= torch.linspace(0, 3**0.5, length)  # a ramp with unit mean power
        embeddings = encoder(waveforms)
        if not embeddings.isfinite().all():
            raise SettingsError(f"{name} returns NaN or infinity for a test signal")
        if embeddings.shape[1] < 2 or torch.equal(embeddings[0], embeddings[1]):
            raise SettingsError(f"{name} is not a speaker encoder: its output is a scalar, or ignores the input")
        dimensions.append(embeddings.shape[1])
    if dimensions[0] != dimensions[1]:
        raise SettingsError(
            f"{name} is not a speaker encoder: its output size depends on the input length,"
            f" got {dimensions[0]} and {dimensions[1]}"
        )


def encode_steps(encoder: Encoder, gallery: Gallery, audio: Tensor, lengths: list[int], step_count: int) -> Tensor:
    """Embed each step as the weighted mean of the sliding windows that cover it.

    Args:
        encoder: Embeds the windows.
        gallery: Provides the centre.
        audio: Waveforms (row, sample) at 16 kHz with unit mean power.
        lengths: The unpadded length of each row.
        step_count: The length of the step axis.

    Returns:
        Centred unit-norm embeddings (row, step, dimension).
    """
    embedding_sums = audio.new_zeros(len(audio), step_count, len(gallery.centre))
    step_centres = torch.arange(step_count, device=audio.device) + 0.5
    for window_length, windows in _plan_windows(lengths).items():
        rows, indices, starts = torch.tensor(windows, device=audio.device).T
        waveforms = F.pad(audio, (0, _MIN_WINDOW_SAMPLES)).unfold(1, window_length, 1)[rows, starts]
        embeddings = F.normalize(encoder(waveforms) - gallery.centre).nan_to_num(0)  # a failed window has no effect
        # (window, step), from -1 at the start of the window to 1 at its end
        offsets = (step_centres * STEP_SAMPLES - starts[:, None]) / window_length * 2 - 1
        weights = (_WINDOW_CENTRE_WEIGHT - offsets.abs()).clamp_min(0)
        # A matrix product, because `index_add_` with repeated rows is not deterministic on CUDA.
        window_count = max(window.index_in_row for window in windows) + 1
        row_weights = weights.new_zeros(len(audio), window_count, step_count)
        row_weights[rows, indices] = weights
        row_embeddings = embeddings.new_zeros(len(audio), window_count, embeddings.shape[1])
        row_embeddings[rows, indices] = embeddings
        embedding_sums += row_weights.mT @ row_embeddings
    return F.normalize(embedding_sums, dim=2)


def _plan_windows(lengths: list[int]) -> dict[int, list[_Window]]:
    """Return every window of rows with these `lengths`, grouped by window length."""
    windows: dict[int, list[_Window]] = {}
    for row, length in enumerate(lengths):
        window_length = max(length, _MIN_WINDOW_SAMPLES) if length <= _MAX_SINGLE_WINDOW_SAMPLES else _WINDOW_SAMPLES
        last_start = max(0, length - window_length)
        starts = [*range(0, last_start - STEP_SAMPLES, _HOP_SAMPLES), last_start]
        windows.setdefault(window_length, []).extend(_Window(row, index, start) for index, start in enumerate(starts))
    return windows


def make_model_spec(encoder: Encoder) -> ModelSpec:
    """Return the specification of the arrays that the library stores per speaker for `encoder`."""

    def fit_speakers(waveforms: list[Tensor]) -> list[Arrays]:
        return [_fit_speaker(encoder, speech) for speech in waveforms]

    return ModelSpec(encoder.key or "", fit_speakers)


def load_gallery(encoder: Encoder, library: Library, device: torch.device) -> Gallery:
    """Build the gallery of `library` on `device`, and calibrate `encoder` on the enrollment probes."""
    models = _collect_models(encoder, library, device)
    model_count = len(models)
    centroids = _stack_arrays(models, "centroid")  # (model, dimension)
    shrinkage = 1 - 1 / model_count**0.5 / 2  # the mean of few speakers is unreliable
    centre = F.normalize(centroids).mean(0) * shrinkage
    centroids = _centre_embeddings(centroids, centre)
    held_out_centroids = _centre_embeddings(_stack_arrays(models, "rest"), centre)  # (model, probe, dimension)
    probes = _centre_embeddings(_stack_arrays(models, "probes"), centre)  # (model, probe, dimension)

    cosines = (probes @ centroids.T).transpose(1, 2)  # (model, model, probe)
    nontarget_cosines = cosines[~torch.eye(model_count, dtype=torch.bool)]
    nontarget_cosine = float(nontarget_cosines.mean())
    target_cosine = float((probes * held_out_centroids).sum(2).mean())
    separation = (target_cosine - nontarget_cosine) / (float(nontarget_cosines.std()) + 1e-6)
    weight = (separation - _ZERO_WEIGHT_SEPARATION) / (_FULL_WEIGHT_SEPARATION - _ZERO_WEIGHT_SEPARATION)
    return Gallery(
        centre=centre.to(device),
        centroids=centroids.to(device),
        nontarget_cosine=nontarget_cosine,
        target_cosine=target_cosine,
        encoder_weight=min(1.0, max(0.0, weight)),
        cohort_fraction=1 - len(library) / model_count,
    )


def _collect_models(encoder: Encoder, library: Library, device: torch.device) -> list[Arrays]:
    """Return the model of each enrolled speaker, followed by the cohort's if the library is small."""
    speakers = [library[name] for name in library.names]
    if encoder.key:
        library.fit_models([make_model_spec(encoder)], device)
        models = [speaker.models[encoder.key] for speaker in speakers]
    else:
        models = [_fit_speaker(encoder, torch.from_numpy(speaker.speech()).to(device)) for speaker in speakers]
    if len(library) < _MIN_GALLERY_SIZE:
        models.extend(_fit_speaker(encoder, speech) for speech in _load_cohort_speech(device))
    return models


def _stack_arrays(models: list[Arrays], name: str) -> Tensor:
    return torch.from_numpy(np.stack([model[name] for model in models]))


def _centre_embeddings(embeddings: Tensor, centre: Tensor) -> Tensor:
    return F.normalize(F.normalize(embeddings, dim=-1) - centre, dim=-1)


def _fit_speaker(encoder: Encoder, speech: Tensor) -> Arrays:
    """Embed the enrollment `speech` (sample,) of one speaker.

    Returns:
        `centroid` (dimension,), the sum of the segment embeddings; `rest` (probe, dimension), that sum without each
        probe's segment; and `probes` (probe, dimension), the probe embeddings.
    """
    segment_count = max(2, len(speech) // _SEGMENT_SAMPLES)
    segment_length = len(speech) // segment_count
    stride = math.ceil(segment_count / _MAX_SEGMENT_COUNT)
    segments = speech[: segment_count * segment_length].view(segment_count, -1)[::stride]
    segments = segments / segments.std(1, keepdim=True).clamp_min(1e-9)
    embeddings = encoder(segments)
    embedding_sum = embeddings.sum(0)
    probe_indices = torch.arange(_PROBE_COUNT, device=speech.device) * len(segments) // _PROBE_COUNT
    probes = _augment_probes(segments[probe_indices, :_PROBE_SAMPLES])
    tensors = {"centroid": embedding_sum, "rest": embedding_sum - embeddings[probe_indices], "probes": encoder(probes)}
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise SettingsError("the encoder returns NaN or infinity for the enrollment speech")
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def _augment_probes(probes: Tensor) -> Tensor:
    """Apply a different spectral tilt to each of `probes` (probe, sample), and add white noise with a fixed seed."""
    tilts = torch.linspace(-_MAX_PROBE_TILT, _MAX_PROBE_TILT, _PROBE_COUNT, device=probes.device)
    tilted = probes + tilts[:, None] * probes.roll(1, 1)
    noise = Randomness(0, probes.device).normal(*probes.shape)
    return tilted / tilted.std(1, keepdim=True) + _PROBE_NOISE_STD * noise


def _load_cohort_speech(device: torch.device) -> list[Tensor]:
    """Return a 16 kHz waveform (sample,) for each bundled speaker at each of `_COHORT_SPEEDS`."""
    waveforms = []
    for paths in find_speaker_files(DEMO_CORPUS_DIRECTORY / "enroll").values():
        chunks = [read_audio(path) for path in paths[:_COHORT_FILE_COUNT]]
        speech = torch.cat([chunk.samples[0] for chunk in chunks]).to(device)
        speech = resample(speech, chunks[0].sample_rate, RATE)
        for speed in _COHORT_SPEEDS:
            perturbed = resample(speech, round(RATE * speed), RATE)
            waveforms.append(perturbed[:_COHORT_SAMPLES])
    return waveforms
