"""Equations 8 to 10: each speaker's Gaussian mixture over AR coefficients, and its EM training."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from speechmc.config.samplers import MaximumLikelihood
from speechmc.dsp.lpc import compute_lpc
from speechmc.errors import SettingsError
from speechmc.inference.clustering import run_kmeans
from speechmc.inference.gmm import GaussianMixture, compute_natural_parameters, compute_quadratic_features, fit_mixture
from speechmc.inference.randomness import Randomness
from speechmc.library import Library, ModelSpec
from speechmc.library.speaker import Arrays

_KMEANS_ITERATIONS = 5
_EM_ITERATIONS = 15
_COVARIANCE_RIDGE = 1e-5
_REFERENCE_LABEL_COUNT = 1000  # above this, the samplers' memory estimates grow with the number of labels
_STORED_NAMES = ("weight", "mean", "covariance")  # array names in a library, in `GaussianMixture` field order


class SpeakerMixtures(NamedTuple):
    """The mixtures of all speakers. A *label* is speaker * component_count + component."""

    natural_parameters: Tensor  # (speaker, component, feature), relative to `centre`
    centre: Tensor  # (order,): subtracting it keeps float32 scores accurate
    log_weight: Tensor  # (label,)
    mean: Tensor  # (label, order)
    precision: Tensor  # (label, order, order), float64
    shift: Tensor  # (label, order), float64: precision @ mean

    @classmethod
    def from_mixture(cls, mixture: GaussianMixture, dtype: torch.dtype = torch.float32) -> "SpeakerMixtures":
        """Convert a float64 `mixture` with leading axes (speaker, component). Scores will have type `dtype`."""
        centre = mixture.mean.mean((0, 1))
        precision = torch.linalg.inv(mixture.covariance).flatten(0, 1)
        shift = (precision @ mixture.mean.flatten(0, 1)[..., None])[..., 0]
        natural_parameters = compute_natural_parameters(mixture._replace(mean=mixture.mean - centre))
        return cls(
            natural_parameters=natural_parameters.to(dtype),
            centre=centre.to(dtype),
            log_weight=mixture.weight.flatten().log().to(dtype),
            mean=mixture.mean.flatten(0, 1).to(dtype),
            precision=precision,
            shift=shift,
        )

    @property
    def speaker_count(self) -> int:
        """The paper's |L|."""
        return self.natural_parameters.shape[0]

    @property
    def component_count(self) -> int:
        """The paper's M."""
        return self.natural_parameters.shape[1]

    @property
    def order(self) -> int:
        """The paper's P."""
        return len(self.centre)

    def get_label(self, speaker: Tensor, component: Tensor) -> Tensor:
        """Return the label of each pair of indices."""
        return speaker * self.component_count + component

    def gather_precision(self, label: Tensor) -> Tensor:
        """Return a new tensor (..., order, order) with the precision matrix of each `label` (...)."""
        return F.embedding(label, self.precision.flatten(1)).unflatten(-1, self.precision.shape[1:])

    def compute_label_log_joint(self, coefficients: Tensor, label: Tensor) -> Tensor:
        """Return the element (...) of `compute_log_joint` at `label` (...), without computing the others."""
        features = compute_quadratic_features(coefficients - self.centre)
        return (features * F.embedding(label, self.natural_parameters.flatten(0, 1))).sum(-1)

    def compute_component_log_joint(self, coefficients: Tensor, speaker: Tensor) -> Tensor:
        """Return the row (batch, chain, frame, component) of `compute_log_joint` for each `speaker` (batch,)."""
        features = compute_quadratic_features(coefficients - self.centre)
        log_joint = features.flatten(1, 2) @ self.natural_parameters[speaker].mT
        return log_joint.unflatten(1, features.shape[1:3])

    def compute_log_joint(self, coefficients: Tensor) -> Tensor:
        """Return log(pi_im N(a; mu_im, Sigma_im)) (..., speaker, component), for `coefficients` (..., order)."""
        features = compute_quadratic_features(coefficients - self.centre)
        log_joint = features @ self.natural_parameters.flatten(0, 1).T
        return log_joint.unflatten(-1, self.natural_parameters.shape[:2])


def fit_speaker_mixtures(waveforms: Sequence[Tensor], settings: MaximumLikelihood) -> SpeakerMixtures:
    """Fit each speaker's mixture by EM, to the LPC coefficients of half-overlapping frames.

    Args:
        waveforms: The clean speech (sample,) of each speaker, at 16 kHz. Pauses are modelled too, unless removed.
        settings: Gives `order`, `components` and `frame_ms`.
    """
    min_sample_count = (settings.components + 1) * settings.frame_length // 2  # one frame per component
    shapes = [tuple(waveform.shape) for waveform in waveforms]
    if not shapes or any(len(shape) != 1 or shape[0] < min_sample_count for shape in shapes):
        raise ValueError(f"waveforms must each have shape (sample,) with sample >= {min_sample_count}, got {shapes}")
    return SpeakerMixtures.from_mixture(_fit_gaussians(waveforms, settings))


def make_model_spec(settings: MaximumLikelihood) -> ModelSpec:
    """Return the library key and the fitting function of the mixtures that `settings` describe."""

    def fit_models(waveforms: list[Tensor]) -> list[Arrays]:
        mixture = _fit_gaussians(waveforms, settings)
        return [{name: field.cpu().numpy() for name, field in zip(_STORED_NAMES, fields)} for fields in zip(*mixture)]

    return ModelSpec(f"ar-1-{settings.order}-{settings.components}-{settings.frame_length}", fit_models)


def _fit_gaussians(waveforms: Sequence[Tensor], settings: MaximumLikelihood) -> GaussianMixture:
    """Return float64 mixtures with leading axes (speaker, component)."""
    frames = [waveform.unfold(0, settings.frame_length, settings.frame_length // 2) for waveform in waveforms]
    coefficients = [compute_lpc(speaker_frames.double(), settings.order) for speaker_frames in frames]
    responsibilities = [_initialize_responsibilities(points, settings.components) for points in coefficients]
    return fit_mixture(
        pad_sequence(coefficients, batch_first=True),
        pad_sequence(responsibilities, batch_first=True),
        _EM_ITERATIONS,
        _COVARIANCE_RIDGE,
    )


def _initialize_responsibilities(points: Tensor, component_count: int) -> Tensor:
    """Return one-hot k-means assignments (frame, component) of `points` (frame, order)."""
    weights = torch.ones_like(points[:, 0])
    labels = run_kmeans(points, weights, component_count, _KMEANS_ITERATIONS, Randomness(0, points.device))
    return F.one_hot(labels, component_count).double()


def load_mixtures(library: Library, settings: MaximumLikelihood, device: torch.device) -> SpeakerMixtures:
    """Return the mixtures of all speakers in `library` on `device`, fitting any that it lacks."""
    if not library:
        raise SettingsError("this sampler needs a library of speakers; only sampler=collapsed has a generic prior")
    arrays = library.get_models(make_model_spec(settings), device)
    mixture = GaussianMixture(*(torch.from_numpy(arrays[name]) for name in _STORED_NAMES))
    return SpeakerMixtures(*(field.to(device) for field in SpeakerMixtures.from_mixture(mixture)))


def estimate_memory_scale(library: Library, settings: MaximumLikelihood) -> float:
    """Return the factor, at least one, by which the size of `library` multiplies a sampler's memory use."""
    return max(1, len(library) * settings.components / _REFERENCE_LABEL_COUNT)
