"""Diarization of whole recordings: the number of speakers, their segments, and the posterior of their identities."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from speechmc.batching.transfers import collate_tensors, make_length_mask, move_to_device
from speechmc.data import CLUSTERING_PARAMETERS_PATH
from speechmc.diarization.binarization import Segment, binarize_activity, extract_segments
from speechmc.diarization.clustering import MIN_CLUSTER_SECONDS, ClusteringParameters, merge_clusters
from speechmc.diarization.sampler import DiarizationDraws, Observations, sample_diarization
from speechmc.dsp.steps import SUBSTEPS_PER_STEP
from speechmc.inference.streams import RowRandomness
from speechmc.results import NON_SPEECH, DiarizationTrace
from speechmc.speakers.identification import SpeakerIdentifier
from speechmc.speakers.prior import SpeakerPrior
from speechmc.speakers.scores import ScoreFormat, StepScores

_EXCLUDED_LOG_PRIOR = -1e4  # stands for a prior of zero; finite, so that every cluster keeps some identity
_ENCODER_FRACTION = 0.6  # an encoder discriminates speakers better, and the bundled network locates changes better
# With these scales, each model gives the true speaker about half a nat per step.
_SAMPLER_SCORE_SCALE = 0.25
_GMM_SCORE_SCALE = 3.0
_MAX_STEP_SCORE = 4.0  # nats; bounds the sampler score relative to the embedding likelihood
_CONFLICT_ROUNDS = 2  # of resolving clusters that have the same most probable speaker
_EPSILON = 1e-6


class DiarizationInput(NamedTuple):
    """One recording after the first pass."""

    packed_scores: Tensor  # (step, column): packed `StepScores`
    prior: SpeakerPrior
    speaker_capacity: int  # the length of the cluster axis; see `get_speaker_capacity`
    stream_key: int = 0  # identifies its random stream


class Diarization(NamedTuple):
    """The diarization of one recording. A cluster without a segment is empty."""

    posterior: NDArray[np.floating]  # (cluster, speaker + 1), with an unknown speaker last
    segments: list[Segment]
    snr_db: float  # the mean over the speech
    overlap_fraction: float  # of the speech
    conversation: DiarizationTrace | None  # its paths hold cluster indices


class DiarizationBatch(NamedTuple):
    """Several `DiarizationInput`s, collated on the device."""

    scores: StepScores
    score_format: ScoreFormat
    log_prior: Tensor  # (batch, speaker + 1)
    min_speakers: Tensor  # (batch,)
    max_speakers: Tensor  # (batch,)
    step_counts: Tensor  # (batch,)


@dataclass(frozen=True)
class Diarizer:
    """Clusters the steps of recordings by speaker, and identifies the clusters. See `make_diarizer`."""

    identifier: SpeakerIdentifier
    parameters: ClusteringParameters
    encoder_weight: float  # from zero to one; see `make_observations`
    seed: int
    device: torch.device
    trace: bool = False  # keep the paths of the chains

    def diarize_batch(self, inputs: Sequence[DiarizationInput], score_format: ScoreFormat) -> list[Diarization]:
        """Return the diarization of each of `inputs`, which must share a `speaker_capacity` and a `score_format`."""
        batch = self._collate_inputs(inputs, score_format)
        scores = batch.scores
        valid = make_length_mask(batch.step_counts, scores.speech_probability.shape[1])
        observations = make_observations(scores, valid, self.encoder_weight)

        capacity = inputs[0].speaker_capacity
        draws = None
        activity = valid[..., None].float()
        if capacity > 1:
            stream_keys = torch.tensor([item.stream_key for item in inputs], dtype=torch.int32, device=self.device)
            randomness = RowRandomness(self.seed, stream_keys).fork()  # independent of the first block's numbers
            limits = (batch.min_speakers, batch.max_speakers)
            draws = sample_diarization(observations, capacity, *limits, self.parameters, randomness)
            activity = draws.speaker_activity
        assignment, posterior = self.identify_clusters(batch, observations, activity)
        merged_activity = (activity @ assignment.mT).clamp_max_(1)
        is_active, probability = binarize_activity(scores.speech_probability, merged_activity)
        segments = extract_segments(is_active, probability, batch.step_counts * SUBSTEPS_PER_STEP)

        speech = observations.speech_probability
        conditions = (scores.snr_db, scores.overlap_probability)
        means = torch.stack([(values[..., 0] * speech).sum(1) / speech.sum(1) for values in conditions])
        snr_db, overlap_fraction = means.tolist()
        traces = _extract_traces(inputs, draws, assignment) if draws and self.trace else [None] * len(inputs)
        return list(map(Diarization, posterior.cpu().numpy(), segments, snr_db, overlap_fraction, traces))

    def identify_clusters(
        self, batch: DiarizationBatch, observations: Observations, activity: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Merge the clusters that belong to one speaker, and identify each from all of its steps.

        Args:
            batch: The scores and priors of the recordings.
            observations: The sampler's observations.
            activity: (batch, step, cluster): the probability that each cluster is active.

        Returns:
            The binary assignment (batch, merged cluster, cluster), and the posterior (batch, merged cluster,
            speaker + 1).
        """
        capacity = activity.shape[2]
        # An overlapped step is weak evidence for either of its speakers.
        membership = activity / activity.sum(2, keepdim=True).clamp_min(1).square()
        log_posterior, seconds = self._score_clusters(batch, membership)
        if capacity == 1:
            return activity.new_ones(len(activity), 1, 1), log_posterior.softmax(2)

        embedding_sums = (membership * observations.weight[..., None]).mT @ observations.embeddings
        enrolled_posterior = log_posterior.softmax(2)[:, None, :, :-1]
        limits = (batch.min_speakers, batch.max_speakers)
        assignment = merge_clusters(embedding_sums[:, None], seconds.mT, self.parameters, *limits, enrolled_posterior)
        assignment = assignment[:, 0]  # without the chain axis
        log_posterior, seconds = self._score_clusters(batch, membership @ assignment.mT)
        log_posterior = _resolve_identity_conflicts(log_posterior, seconds)
        return assignment, _apply_succession_prior(log_posterior, seconds)

    def _score_clusters(self, batch: DiarizationBatch, membership: Tensor) -> tuple[Tensor, Tensor]:
        """Return the unnormalized log posterior (batch, cluster, speaker + 1), and the seconds (batch, cluster, 1)."""
        pooled = batch.scores.pool_by_cluster(membership)
        log_posterior = self.identifier.compute_log_odds(pooled, batch.score_format) + batch.log_prior[:, None]
        return log_posterior.clamp_min(_EXCLUDED_LOG_PRIOR), pooled.seconds

    def _collate_inputs(self, inputs: Sequence[DiarizationInput], score_format: ScoreFormat) -> DiarizationBatch:
        if len(inputs) == 1:  # a long recording is alone in its batch, and its scores are too large to copy
            packed_scores = move_to_device(inputs[0].packed_scores[None], self.device)
        else:
            packed_scores = collate_tensors([item.packed_scores for item in inputs], self.device, 0)
        log_prior = torch.from_numpy(np.array([item.prior.log_prior for item in inputs]))
        counts = [(item.packed_scores.shape[0], item.prior.min_speakers, item.prior.max_speakers) for item in inputs]
        step_counts, min_speakers, max_speakers = torch.tensor(counts, device=self.device).T
        return DiarizationBatch(
            scores=StepScores.unpack_columns(packed_scores, score_format.column_counts),
            score_format=score_format,
            log_prior=move_to_device(log_prior, self.device),
            min_speakers=min_speakers,
            max_speakers=max_speakers,
            step_counts=step_counts,
        )


def make_diarizer(identifier: SpeakerIdentifier, seed: int, device: torch.device, *, trace: bool = False) -> Diarizer:
    """Build a diarizer whose parameters are interpolated between those fitted with and without an encoder."""
    fitted = {name: np.array(parameters) for name, parameters in load_clustering_parameters().items()}
    parameters = fitted["alone"]
    encoder_weight = 0.0
    if gallery := identifier.gallery:
        # Encoder embeddings are centred on the enrolled speakers, and on a cohort as far as those are too few.
        with_encoder = fitted["with_encoder"]
        with_encoder = with_encoder + (fitted["blind_encoder"] - with_encoder) * gallery.cohort_fraction
        encoder_weight = gallery.encoder_weight
        parameters = parameters + encoder_weight * (with_encoder - parameters)
    return Diarizer(identifier, ClusteringParameters(*parameters.tolist()), encoder_weight, seed, device, trace)


@cache
def load_clustering_parameters() -> dict[str, ClusteringParameters]:
    """Return the bundled parameters: `alone` for no encoder, `with_encoder`, and `blind_encoder` for no library."""
    stored = json.loads(CLUSTERING_PARAMETERS_PATH.read_text())
    return {name: ClusteringParameters(**fields) for name, fields in stored.items()}


def make_observations(scores: StepScores, valid: Tensor, encoder_weight: float) -> Observations:
    """Combine the embeddings of `scores` into one vector per step, and their speaker scores into one per speaker.

    Args:
        scores: The scores of a batch of recordings.
        valid: (batch, step): false in padding.
        encoder_weight: From zero to one: how much the pretrained encoder counts, by how well it discriminates.
    """
    speech = scores.speech_fraction
    # The norm of an embedding reflects the network's confidence, so only its mean over the speech is normalized.
    mean_norm = (scores.embedding.norm(dim=2) * speech).sum(1) / (speech.sum(1) + _EPSILON) + _EPSILON
    encoder_fraction = _ENCODER_FRACTION * encoder_weight
    embeddings = torch.cat([scores.embedding, scores.encoder_embedding], 2)
    bundled_dimension = scores.embedding.shape[2]
    embeddings[..., :bundled_dimension].div_(mean_norm[:, None, None]).mul_((1 - encoder_fraction) ** 0.5)
    embeddings[..., bundled_dimension:].mul_(encoder_fraction**0.5)

    speaker_scores = _SAMPLER_SCORE_SCALE * scores.sampler_scores
    if scores.gmm_scores.shape[2]:
        speaker_scores = speaker_scores + _GMM_SCORE_SCALE * scores.gmm_scores[..., : speaker_scores.shape[2]]
    centred_scores = speaker_scores - speaker_scores.mean(2, keepdim=True)
    return Observations(
        embeddings=embeddings,
        speaker_scores=centred_scores.clamp(-_MAX_STEP_SCORE, _MAX_STEP_SCORE),
        speech_probability=speech,
        overlap_probability=scores.overlap_probability[..., 0],
        valid=valid,
    )


def _resolve_identity_conflicts(log_posterior: Tensor, seconds: Tensor) -> Tensor:
    """Where clusters share a most probable enrolled speaker, exclude that speaker from all but one of them.

    The cluster with the highest product of probability and duration keeps the speaker.
    """
    column_count = log_posterior.shape[2]
    is_enrolled = torch.arange(column_count, device=log_posterior.device) < column_count - 1
    for _ in range(_CONFLICT_ROUNDS):
        is_best_speaker = log_posterior == log_posterior.amax(2, keepdim=True)
        priority = log_posterior.log_softmax(2) + seconds.clamp_min(_EPSILON).log()
        priority = priority.where(is_best_speaker, -math.inf)
        is_outranked = (priority < priority.amax(1, keepdim=True)) & (priority > -math.inf) & is_enrolled
        log_posterior = log_posterior.masked_fill(is_outranked, _EXCLUDED_LOG_PRIOR / 2)
    return log_posterior


def _apply_succession_prior(log_posterior: Tensor, seconds: Tensor) -> Tensor:
    """Return the posterior, with each cluster's odds of being enrolled updated from the other clusters.

    This is Laplace's rule of succession: among enrolled speakers, another speaker is more probably enrolled too.
    """
    unknown_probability = log_posterior.softmax(2)[..., -1:]
    counts = torch.cat([unknown_probability, 1 - unknown_probability], 2) * (seconds > MIN_CLUSTER_SECONDS)
    log_other_counts = (counts.sum(1, keepdim=True) - counts).log1p()
    enrolled_log_odds = log_other_counts.diff(dim=2)
    return (log_posterior - F.pad(enrolled_log_odds, (log_posterior.shape[2] - 1, 0))).softmax(2)


def _extract_traces(
    inputs: Sequence[DiarizationInput], draws: DiarizationDraws, assignment: Tensor
) -> list[DiarizationTrace]:
    """Copy the paths of the chains to the host, renumbered by `assignment` (batch, merged cluster, cluster)."""
    chain_count = draws.paths.shape[1]
    merged_index = assignment.argmax(1)[:, None].expand(-1, chain_count, -1)
    paths = merged_index.gather(2, draws.paths.clamp_min(0)).where(draws.paths != NON_SPEECH, NON_SPEECH)
    return [
        DiarizationTrace(recording_paths[:, : len(item.packed_scores)], speaker_count)
        for item, recording_paths, speaker_count in zip(inputs, paths.cpu().numpy(), draws.speaker_count.cpu().numpy())
    ]
