"""Speaker profiles: the GMM supervector and the embedding that the library stores for each speaker."""

from functools import cache, lru_cache
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor

from speechmc.data import COHORT_PATH, EMBEDDER_PATH, UBM_PATH
from speechmc.dsp import mel
from speechmc.dsp.bands import compute_band_power, detect_passband, is_narrowband
from speechmc.dsp.stft import RATE
from speechmc.files import hash_file
from speechmc.library import Library, ModelSpec
from speechmc.library.speaker import Arrays
from speechmc.networks.embedder import Embedder
from speechmc.networks.layers import load_network
from speechmc.speakers import gmm_ubm

COHORT_TOP_K = 5  # a score is normalized by the mean of this many runner-up scores
_SEGMENT_SAMPLES = 4 * RATE  # enrollment speech is processed in segments of the default block length
_AUGMENTATION_NOISE_POWER = 0.1  # each segment is also embedded in white noise of this power, as test audio may be
_EMBEDDER_BATCH_SIZE = 8  # segments
_PASSBAND_SEGMENT_STRIDE = 3  # the passband is detected on every third segment


class SpeakerProfiles(NamedTuple):
    """The profiles of a library. The *model* axis holds the enrolled speakers followed by the bundled cohort."""

    supervector: Tensor  # (model, component * feature), with unit norm
    embedding: Tensor  # (model, dimension), with unit norm
    narrowband: Tensor  # (speaker,): 1 if the enrollment speech is telephone-band
    seconds: Tensor  # (speaker,): the duration of the enrollment speech
    cohort_similarity: Tensor  # (speaker, 2): the mean cosine with the nearest other supervectors, and embeddings


@lru_cache(maxsize=8)
def load_embedder(device: torch.device) -> Embedder:
    """Return the bundled speaker embedding network on `device`."""
    return load_network(Embedder, EMBEDDER_PATH, device)


def split_into_segments(speech: Tensor, target_length: int = _SEGMENT_SAMPLES) -> Tensor:
    """Split `speech` (sample,) into equal segments (segment, sample) of about `target_length` and unit mean power."""
    segment_count = max(1, round(len(speech) / target_length))
    segment_length = len(speech) // segment_count
    segments = speech[: segment_count * segment_length].view(segment_count, -1)
    rms = segments.square().mean(1, keepdim=True).sqrt()
    return segments / rms.clamp_min(1e-9)


def fit_embedding(mel_power: Tensor) -> Tensor:
    """Return the unit-norm embedding (dimension,) of one speaker's `mel_power` (segment, frame, mel)."""
    embedder = load_embedder(mel_power.device)
    augmented = torch.cat([mel_power, (mel_power + _AUGMENTATION_NOISE_POWER) / (1 + _AUGMENTATION_NOISE_POWER)])
    embeddings = torch.cat([embedder(batch) for batch in augmented.split(_EMBEDDER_BATCH_SIZE)])
    return F.normalize(embeddings.sum((0, 1)), dim=0)


def fit_supervector(ubm: gmm_ubm.UniversalBackgroundModel, mel_power: Tensor) -> Tensor:
    """Return the unit-norm supervector (component * feature,) of one speaker's `mel_power` (segment, frame, mel)."""
    features = gmm_ubm.compute_features(mel_power, torch.ones_like(mel_power[..., 0]))
    concatenated = gmm_ubm.CepstralFeatures(features.values.flatten(0, 1)[None], features.weight.flatten()[None])
    return F.normalize(gmm_ubm.compute_supervector(ubm, concatenated))[0]


def _fit_profile(speech: Tensor) -> Arrays:
    segments = split_into_segments(speech)
    mel_power = mel.compute_mel_power(segments)
    mean_band_power = compute_band_power(segments[::_PASSBAND_SEGMENT_STRIDE]).mean((0, 1))
    passband = detect_passband(mean_band_power[1:])
    tensors = {
        "supervector": fit_supervector(gmm_ubm.load_ubm(speech.device), mel_power).half(),
        "embedding": fit_embedding(mel_power),
        "narrow": is_narrowband(passband)[None].float(),
    }
    return {name: tensor.cpu().numpy() for name, tensor in tensors.items()}


def _fit_profiles(waveforms: list[Tensor]) -> list[Arrays]:
    return [_fit_profile(speech) for speech in waveforms]


@cache
def make_model_spec() -> ModelSpec:
    """Return the profile specification. Its key hashes the bundled weights, so retraining invalidates old profiles."""
    return ModelSpec(f"profile-1-{hash_file(UBM_PATH)[:8]}-{hash_file(EMBEDDER_PATH)[:8]}", _fit_profiles)


def load_profiles(library: Library, device: torch.device) -> SpeakerProfiles:
    """Return the profiles of `library` and the cohort on `device`, first fitting any that are missing."""
    arrays = library.get_models(make_model_spec(), device)
    enrolled = {name: torch.from_numpy(array).float() for name, array in arrays.items()}
    cohort = load_file(COHORT_PATH)
    supervectors = torch.cat([enrolled["supervector"], cohort["supervector"].float()])
    embeddings = torch.cat([enrolled["embedding"], cohort["embedding"].float()])
    similarities = [compute_cohort_mean(vectors[: len(library)] @ vectors.T) for vectors in (supervectors, embeddings)]
    seconds = torch.tensor([library[name].seconds for name in library.names])
    return SpeakerProfiles(
        supervector=supervectors.to(device),
        embedding=embeddings.to(device),
        narrowband=enrolled["narrow"][:, 0].to(device),
        seconds=seconds.to(device),
        cohort_similarity=torch.stack(similarities, 1).to(device),
    )


def compute_cohort_mean(scores: Tensor) -> Tensor:
    """Average the `COHORT_TOP_K` highest `scores` (..., model) after the highest, which may be the target's."""
    return scores.topk(1 + COHORT_TOP_K).values[..., 1:].mean(-1)
