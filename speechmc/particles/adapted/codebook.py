"""Fitting the codewords of a `SpeakerModel`: per-frame envelopes, LBG clustering, then Lloyd refinement."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.dsp import cepstrum
from speechmc.dsp.pitch import PITCH_COUNT
from speechmc.inference.clustering import Partition, run_lbg
from speechmc.particles.adapted.speaker_model import EXCITATION_COUNT, get_excitations
from speechmc.particles.spectra import MEL_COUNT, get_envelope_basis

UNVOICED_CODEWORD_COUNT = 15  # with silence and 64 voiced codewords this gives 80, an efficient size for matmul

# The envelopes of single frames.
_CHUNK_FRAMES = 256
_ENVELOPE_ITERATIONS = 10
_ENVELOPE_DAMPING = 1e-2  # added to the numerator and the denominator of each multiplicative update

# The clustering features: a total envelope, the noise envelope, the sharp comb's envelope and the log level.
_HARMONIC_FEATURE_WEIGHT = 0.7  # of both combs in the total envelope
_NOISE_FEATURE_WEIGHT = 0.1
_SHARP_FEATURE_WEIGHT = 0.03
_LEVEL_FEATURE_WEIGHT = 0.06  # relative to the mean norm of the other features
_FEATURE_EXPONENT = 0.35  # this power law replaces the logarithm of MFCCs

# The refinement.
_SHARED_RESPONSE_ITERATIONS = 2
_LLOYD_ITERATIONS = 4
_CENTROID_ITERATIONS = 2
_VOICING_MISMATCH_DISTANCE = 1e3  # excludes voiced codewords from unvoiced frames, and the reverse
_MEMBERSHIP_TEMPERATURE = 0.1  # relative to the mean distance to the nearest codeword


class Codebook(NamedTuple):
    """The voiced codewords, followed by the unvoiced ones."""

    cepstra: Tensor  # (codeword, excitation, coefficient)
    smooth_envelopes: Tensor  # (codeword, excitation, band): the inverted `cepstra`
    envelopes: Tensor  # (codeword, excitation, band): at full resolution
    membership: Tensor  # (frame, codeword): the soft assignment of each training frame


class _TrainingFrames(NamedTuple):
    magnitude: Tensor  # (frame, band), normalized to unit sum
    level: Tensor  # (frame,): the sum before normalization
    weight: Tensor  # (frame,): increases with the level
    pitch: Tensor  # (frame,)
    excitation: Tensor  # (frame, excitation, band)


def fit_codebook(magnitude: Tensor, pitch: Tensor, voiced_count: int) -> Codebook:
    """Fit `voiced_count` voiced codewords and `UNVOICED_CODEWORD_COUNT` unvoiced ones.

    Args:
        magnitude: (frame, band): the enrollment spectrogram.
        pitch: (frame,): indices into the pitch grid, or `PITCH_COUNT` if unvoiced.
        voiced_count: The number of voiced codewords.
    """
    level = magnitude.sum(1)
    frames = _TrainingFrames(
        magnitude=magnitude / level[:, None],
        level=level,
        weight=(level / level.mean()).sqrt(),
        pitch=pitch,
        excitation=get_excitations(magnitude.device).index_select(0, pitch),
    )
    codeword_count = voiced_count + UNVOICED_CODEWORD_COUNT
    basis = get_envelope_basis(MEL_COUNT, magnitude.device)

    frame_envelopes = _fit_frame_envelopes(frames, basis)
    labels = _cluster_frames(frames, frame_envelopes, basis, voiced_count)
    partition = Partition(labels, frames.weight, codeword_count)
    envelope_sums = partition.compute_sums(frame_envelopes)
    weight_sums = partition.cluster_weight[:, None, None]
    cepstra = cepstrum.compute_mfcc(envelope_sums / (weight_sums + 1e-6) + 1e-7, MEL_COUNT)

    smooth_envelopes = cepstrum.invert_mfcc(cepstra, basis)
    envelopes, membership = _refine_envelopes(frames, labels, smooth_envelopes, voiced_count)
    return Codebook(cepstra=cepstra, smooth_envelopes=smooth_envelopes, envelopes=envelopes, membership=membership)


def _fit_frame_envelopes(frames: _TrainingFrames, basis: Tensor) -> Tensor:
    """Return each frame's smooth envelopes (frame, excitation, mel), by multiplicative updates of the KL divergence."""
    mel_magnitude = frames.magnitude @ basis.T / basis.sum(1)
    envelopes = (mel_magnitude / EXCITATION_COUNT)[:, None].repeat(1, EXCITATION_COUNT, 1)
    is_voiced = frames.pitch < PITCH_COUNT
    # The combs of an unvoiced frame are zero, so only its last envelope, that of the noise, is updated.
    for is_member, active in ((is_voiced, slice(None)), (~is_voiced, slice(-1, None))):
        for index in is_member.nonzero()[:, 0].split(_CHUNK_FRAMES):
            envelope = envelopes.index_select(0, index)[:, active].contiguous()
            excitation = frames.excitation[:, active].index_select(0, index)
            magnitude = frames.magnitude.index_select(0, index)
            denominator = excitation @ basis.T + _ENVELOPE_DAMPING
            for _ in range(_ENVELOPE_ITERATIONS):
                ratio = magnitude / _sum_excitations(envelope @ basis, excitation).clamp_min_(1e-9)
                numerator = (excitation * ratio[:, None]) @ basis.T + _ENVELOPE_DAMPING
                envelope.mul_(numerator / denominator)
            envelopes[index, active] = envelope
    return envelopes


def _cluster_frames(frames: _TrainingFrames, frame_envelopes: Tensor, basis: Tensor, voiced_count: int) -> Tensor:
    """Return LBG labels (frame,). Voiced and unvoiced frames are clustered separately."""
    is_voiced = frames.pitch < PITCH_COUNT
    is_active = torch.stack([is_voiced, is_voiced, torch.ones_like(is_voiced)], 1)
    sharp, wide, noise = torch.where(is_active[..., None], frame_envelopes, 0).unbind(1)
    total = _HARMONIC_FEATURE_WEIGHT * (sharp + wide) + noise
    features = torch.stack([total, _NOISE_FEATURE_WEIGHT * noise, _SHARP_FEATURE_WEIGHT * sharp], 1)
    features = ((features * basis.sum(1).sqrt()) ** _FEATURE_EXPONENT).flatten(1)
    level_feature = _LEVEL_FEATURE_WEIGHT * frames.level.log()[:, None] * features.norm(dim=1).mean()
    features = torch.cat([features, level_feature], 1)

    labels = torch.zeros_like(frames.pitch)
    groups = ((is_voiced, 0, voiced_count), (~is_voiced, voiced_count, UNVOICED_CODEWORD_COUNT))
    for is_member, first_label, cluster_count in groups:
        if is_member.any():
            _, group_labels = run_lbg(features[is_member], frames.weight[is_member], cluster_count)
            labels[is_member] = first_label + group_labels
    return labels


def _refine_envelopes(
    frames: _TrainingFrames, labels: Tensor, smooth_envelopes: Tensor, voiced_count: int
) -> tuple[Tensor, Tensor]:
    """Return full-resolution envelopes, shrunk towards `smooth_envelopes`, and the membership (frame, codeword)."""
    codeword_count = len(smooth_envelopes)

    # Fit the fine frequency response that all of the speaker's codewords share.
    prior_envelopes = smooth_envelopes
    partition = Partition(labels, frames.weight, codeword_count)
    excitation_sums = partition.compute_sums(frames.excitation)
    for _ in range(_SHARED_RESPONSE_ITERATIONS):
        observed = _attribute_magnitude(frames, labels, partition, prior_envelopes).sum(0) + 1e-4
        predicted = (prior_envelopes * excitation_sums).sum(0) + 1e-4
        prior_envelopes = prior_envelopes * observed / predicted

    # Run Lloyd's algorithm, with each frame's pitch fixed.
    envelopes = prior_envelopes
    compressed_frames = F.normalize(frames.magnitude.sqrt().sqrt(), dim=1)
    is_voiced_codeword = torch.arange(codeword_count, device=envelopes.device) < voiced_count
    is_mismatched = (frames.pitch < PITCH_COUNT)[:, None] != is_voiced_codeword
    for _ in range(_LLOYD_ITERATIONS):
        partition = Partition(labels, frames.weight, codeword_count)
        excitation_sums = partition.compute_sums(frames.excitation)
        for _ in range(_CENTROID_ITERATIONS):
            observed = _attribute_magnitude(frames, labels, partition, envelopes)
            envelopes = (observed + prior_envelopes) / (excitation_sums + 1)
        distance = _compute_distances(compressed_frames, frames.pitch, envelopes)
        min_distance, labels = distance.masked_fill_(is_mismatched, _VOICING_MISMATCH_DISTANCE).min(1)
    temperature = _MEMBERSHIP_TEMPERATURE * min_distance.mean() + 1e-9
    return envelopes, (-distance / temperature).softmax(1)


def _compute_distances(compressed_frames: Tensor, frame_pitch: Tensor, envelopes: Tensor) -> Tensor:
    """Return 1 - cosine^2 (frame, codeword) between fourth-root magnitudes, with each codeword at the frame's pitch."""
    sorted_pitch, order = frame_pitch.sort(stable=True)
    pitches, frame_counts = sorted_pitch.unique_consecutive(return_counts=True)
    excitations = get_excitations(envelopes.device)[pitches, None]
    compressed_spectra = _sum_excitations(envelopes, excitations).sqrt_().sqrt_()  # (pitch, codeword, band)
    compressed_spectra /= compressed_spectra.norm(dim=2, keepdim=True).clamp_min(1e-12)
    frame_groups = compressed_frames.index_select(0, order).split(frame_counts.tolist())
    cosine = torch.cat([group @ spectra.T for group, spectra in zip(frame_groups, compressed_spectra)])
    return torch.empty_like(cosine).index_copy_(0, order, 1 - cosine.square())


def _attribute_magnitude(frames: _TrainingFrames, labels: Tensor, partition: Partition, envelopes: Tensor) -> Tensor:
    """Return the observed magnitude (codeword, excitation, band) that each of `envelopes` explains in its frames."""
    frame_envelopes = envelopes.index_select(0, labels)
    ratio = frames.magnitude / _sum_excitations(frame_envelopes, frames.excitation)
    return envelopes * partition.compute_sums(torch.mul(frames.excitation, ratio[:, None], out=frame_envelopes))


def _sum_excitations(envelopes: Tensor, excitations: Tensor) -> Tensor:
    """Return the product of two tensors (..., excitation, band), summed over the excitations without storing it."""
    first_pair, *other_pairs = zip(envelopes.unbind(-2), excitations.unbind(-2))
    spectra = torch.mul(*first_pair)
    for envelope, excitation in other_pairs:
        spectra.addcmul_(envelope, excitation)
    return spectra
