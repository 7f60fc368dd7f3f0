"""The diarization Gibbs sampler. Each sweep draws the HMM path, the mixture weights and the cluster centroids."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.diarization import clustering, hmm
from speechmc.diarization.clustering import MIN_CLUSTER_SECONDS, ClusteringParameters
from speechmc.dsp.steps import STEP_SECONDS
from speechmc.inference.randomness import Randomness
from speechmc.results import NON_SPEECH
from speechmc.speakers.prior import MAX_SPEAKER_COUNT

CHAIN_COUNT = 8
_BURN_IN_ROUNDS = 3  # each round starts by seeding the empty clusters, and ends with a merge
_SWEEPS_PER_ROUND = 2
_BURN_IN_SWEEPS = _BURN_IN_ROUNDS * _SWEEPS_PER_ROUND
_SAMPLING_SWEEPS = 6
_OFFSET_STRIDE = 5  # coprime with `hmm.SEGMENT_STEPS`, so that successive sweeps fix different steps

_CAPACITIES = (4, 8, 12, MAX_SPEAKER_COUNT)
_SPARE_CLUSTERS = 2  # the capacity exceeds the required number of clusters by at least this
_MIN_DURATIONS_PER_CLUSTER = 4  # one cluster is required per this many MIN_CLUSTER_SECONDS of speech

_DIRICHLET_CONCENTRATION = 0.3  # below one, so that the weight of a rarely drawn cluster decays
_MIN_GAMMA_VARIATE = 1e-4  # added before normalization, so that no mixture weight is zero
_OVERLAP_DISCOUNT = 0.8  # the fraction of a step's weight that is removed if two speakers overlap
_MERGE_SCORE_SCALE = 0.15  # steps are correlated, so a cluster needs seconds of speech before its identity counts
_EMPTY_CLUSTER_SIMILARITY = -9.0  # replaces the cosine similarity with a zero centroid, so that it gets no steps
_MIN_COUNTED_SECONDS = MIN_CLUSTER_SECONDS / 2  # of a cluster that counts toward `speaker_count`

# Bounds on the refiner's probabilities, which limit the evidence of a single step.
_SPEECH_PROBABILITY_RANGE = (0.02, 0.98)
_OVERLAP_PROBABILITY_RANGE = (0.002, 0.98)
# Those probabilities include a class prior. It is divided out, since the transitions would apply it again.
_PAUSE_PRIOR = 0.25
_SINGLE_SPEAKER_PRIOR = 0.65
_OVERLAP_PRIOR = 0.1


class Observations(NamedTuple):
    """Every field starts with (batch, step), and is zero in padding."""

    embeddings: Tensor  # (dimension,): of norm about one
    speaker_scores: Tensor  # (speaker,): the evidence for each enrolled speaker, approximately in nats
    speech_probability: Tensor
    overlap_probability: Tensor  # conditional on speech
    valid: Tensor  # false in padding

    @property
    def weight(self) -> Tensor:
        """(batch, step): the weight of each step's embedding."""
        return self.speech_probability * (1 - _OVERLAP_DISCOUNT * self.overlap_probability)


class DiarizationDraws(NamedTuple):
    """The output of the chains, with their cluster labels aligned."""

    speaker_activity: Tensor  # (batch, step, cluster): the probability that each cluster is speaking, or spoke last
    paths: Tensor  # (batch, chain, step): each chain's final path, as the lowest active cluster or `NON_SPEECH`
    speaker_count: Tensor  # (batch, chain, sweep), including the burn-in


class _Clusters(NamedTuple):
    """The cluster parameters. Every field starts with (batch, chain, cluster)."""

    mixture_weights: Tensor
    centroids: Tensor  # (dimension,): unit vectors, or zero for an empty cluster
    speaker_posterior: Tensor  # (speaker,): over the enrolled speakers


class _Assignment(NamedTuple):
    """A path and its statistics. Every field starts with (batch, chain)."""

    path: Tensor  # (step,): HMM states
    membership: Tensor  # (step, cluster): each step's fraction in each cluster
    counts: Tensor  # (cluster,): the number of draws from the mixture weights
    seconds: Tensor  # (cluster,): the speech duration


def get_speaker_capacity(speech_seconds: float, min_speakers: int, max_speakers: int) -> int:
    """Return the length of the cluster axis: 1, 4, 8, 12 or 16. Recordings with equal capacity share a batch.

    Args:
        speech_seconds: The duration of the recording's speech.
        min_speakers: The lower bound on the number of speakers.
        max_speakers: The upper bound on the number of speakers.
    """
    max_cluster_count = int(speech_seconds / MIN_CLUSTER_SECONDS)
    if max_speakers == 1 or (max_cluster_count < 2 and min_speakers == 1):
        return 1
    required_count = max(min_speakers, max_cluster_count / _MIN_DURATIONS_PER_CLUSTER) + _SPARE_CLUSTERS
    return next((capacity for capacity in _CAPACITIES if capacity >= required_count), MAX_SPEAKER_COUNT)


def sample_diarization(
    observations: Observations,
    speaker_capacity: int,
    min_speakers: Tensor,
    max_speakers: Tensor,
    parameters: ClusteringParameters,
    randomness: Randomness,
) -> DiarizationDraws:
    """Run `CHAIN_COUNT` chains over each recording.

    Args:
        observations: A batch of whole recordings.
        speaker_capacity: The length of the cluster axis.
        min_speakers: (batch,): the lower bound on the number of speakers.
        max_speakers: (batch,): the upper bound on the number of speakers.
        parameters: The emission model and the merge criterion.
        randomness: The source of random numbers.
    """
    gibbs = _GibbsSteps(observations, speaker_capacity, parameters, randomness)
    batch_size, step_count = observations.valid.shape
    clusters = gibbs.seed_clusters(gibbs.make_empty_centroids())
    path = gibbs.initialize_path(clusters)
    mean_activity = gibbs.step_weight.new_zeros(batch_size, CHAIN_COUNT, step_count, speaker_capacity)
    speaker_counts = []
    for sweep in range(_BURN_IN_SWEEPS + _SAMPLING_SWEEPS):
        is_burn_in = sweep < _BURN_IN_SWEEPS
        if is_burn_in and sweep > 0 and sweep % _SWEEPS_PER_ROUND == 0:
            clusters = gibbs.seed_clusters(clusters.centroids)

        uniform = randomness.uniform(batch_size, 3, CHAIN_COUNT, step_count + hmm.SEGMENT_STEPS)
        path_uniform, count_uniform, centroid_uniform = uniform.unbind(1)
        path = gibbs.sample_path(clusters, path, sweep * _OFFSET_STRIDE % hmm.SEGMENT_STEPS, path_uniform)
        assignment = gibbs.sample_assignment(clusters, path, count_uniform[..., :step_count])
        if is_burn_in and (sweep + 1) % _SWEEPS_PER_ROUND == 0:
            assignment = gibbs.merge_clusters(assignment, min_speakers, max_speakers)
            path = assignment.path
        clusters = gibbs.sample_clusters(assignment, centroid_uniform[..., :step_count])

        speaker_counts.append((assignment.seconds >= _MIN_COUNTED_SECONDS).sum(2))
        del assignment  # its membership is as large as `mean_activity`: 77 MB for ten hours
        if not is_burn_in:
            mean_activity += gibbs.state_space.activity[path].div_(_SAMPLING_SWEEPS)

    speaker_activity, label_map = align_chain_labels(mean_activity, gibbs.step_weight)
    cluster_path = label_map.gather(2, gibbs.state_space.activity.argmax(1)[path])
    is_speech = gibbs.state_space.active_count[path] > 0
    return DiarizationDraws(
        speaker_activity=speaker_activity,
        paths=cluster_path.where(is_speech, NON_SPEECH),
        speaker_count=torch.stack(speaker_counts, 2),
    )


class _GibbsSteps:
    """The updates of a sweep, and the tensors that they share for one batch."""

    def __init__(
        self, observations: Observations, cluster_count: int, parameters: ClusteringParameters, randomness: Randomness
    ) -> None:
        self.observations = observations
        self.cluster_count = cluster_count
        self.parameters = parameters
        self.randomness = randomness
        self.step_weight = observations.weight
        self.state_space = hmm.get_state_space(cluster_count, self.step_weight.device)
        self.state_membership = F.normalize(self.state_space.activity, p=1, dim=1)  # (state, cluster)
        # Each of these is (batch, 1, step, ...), to broadcast over chains.
        self.weighted_embeddings = (observations.embeddings * self.step_weight[..., None])[:, None]
        self.speaker_scores = observations.speaker_scores[:, None]
        self.count_log_likelihood = _compute_count_log_likelihood(observations)[:, None]

    def make_empty_centroids(self) -> Tensor:
        batch_size, _, dimension = self.observations.embeddings.shape
        return self.step_weight.new_zeros(batch_size, CHAIN_COUNT, self.cluster_count, dimension)

    def seed_clusters(self, centroids: Tensor) -> _Clusters:
        """Seed the empty `centroids`, and reset the mixture weights and the speaker posteriors of all clusters."""
        cluster_shape = centroids.shape[:3]
        uniform = self.randomness.uniform(*cluster_shape)
        return _Clusters(
            mixture_weights=centroids.new_full(cluster_shape, 1 / self.cluster_count),
            centroids=clustering.seed_centroids(self.observations.embeddings, self.step_weight, centroids, uniform),
            speaker_posterior=centroids.new_zeros(*cluster_shape, self.speaker_scores.shape[3]),
        )

    def initialize_path(self, clusters: _Clusters) -> Tensor:
        """Assign each step to its most likely cluster."""
        return self.state_space.encode_speech(self._compute_cluster_log_likelihood(clusters).argmax(3))

    def sample_path(self, clusters: _Clusters, path: Tensor, offset: int, uniform: Tensor) -> Tensor:
        """Draw the HMM path given `clusters`. The other arguments are those of `hmm.sample_path`."""
        cluster_log_likelihood = self._compute_cluster_log_likelihood(clusters)

        def compute_emission(steps: slice) -> Tensor:
            speaker_term = cluster_log_likelihood[:, :, steps] @ self.state_membership.T
            return speaker_term + self.count_log_likelihood[:, :, steps][..., self.state_space.active_count]

        transition = self.state_space.compute_transition(clusters.mixture_weights)
        return hmm.sample_path(transition, compute_emission, path, self.observations.valid, offset, uniform)

    def sample_assignment(self, clusters: _Clusters, path: Tensor, uniform: Tensor) -> _Assignment:
        """Draw the auxiliary counts given `path`, and compute its statistics. `uniform` is (batch, chain, step)."""
        valid = self.observations.valid
        counts = hmm.sample_cluster_counts(self.state_space, clusters.mixture_weights, path, valid, uniform)
        membership = self.state_membership[path]
        seconds = (self.step_weight[:, None, None] @ membership)[:, :, 0] * STEP_SECONDS
        return _Assignment(path=path, membership=membership, counts=counts, seconds=seconds)

    def merge_clusters(self, assignment: _Assignment, min_speakers: Tensor, max_speakers: Tensor) -> _Assignment:
        """Merge similar clusters at the burn-in threshold. In the new path, overlaps are reduced to one cluster."""
        threshold = self.parameters.merge_threshold + self.parameters.burn_in_margin
        cluster_scores = assignment.membership.mT @ self.speaker_scores
        merge_matrix = clustering.merge_clusters(
            embedding_sums=assignment.membership.mT @ self.weighted_embeddings,
            seconds=assignment.seconds,
            parameters=self.parameters._replace(merge_threshold=threshold),
            min_speakers=min_speakers,
            max_speakers=max_speakers,
            speaker_posterior=(_MERGE_SCORE_SCALE * cluster_scores).softmax(3),
        )
        membership = assignment.membership @ merge_matrix.mT
        cluster_index = membership.argmax(3)
        is_speech = self.state_space.active_count[assignment.path] > 0
        speech_state = self.state_space.encode_speech(cluster_index)
        pause_state = self.state_space.encode_pause(cluster_index)
        return _Assignment(
            path=torch.where(is_speech, speech_state, pause_state),
            membership=membership,
            counts=(merge_matrix @ assignment.counts[..., None])[..., 0],
            seconds=(merge_matrix @ assignment.seconds[..., None])[..., 0],
        )

    def sample_clusters(self, assignment: _Assignment, uniform: Tensor) -> _Clusters:
        """Draw the mixture weights and the centroids given `assignment`. `uniform` is (batch, chain, step)."""
        gamma = self.randomness.gamma(assignment.counts + _DIRICHLET_CONCENTRATION)
        # Rubin's Bayesian bootstrap draws each centroid with the dispersion of the cluster's embeddings.
        bootstrap_weights = assignment.membership * -uniform[..., None].log()
        return _Clusters(
            mixture_weights=F.normalize(gamma + _MIN_GAMMA_VARIATE, p=1, dim=2),
            centroids=F.normalize(bootstrap_weights.mT @ self.weighted_embeddings, dim=3),
            speaker_posterior=(assignment.membership.mT @ self.speaker_scores).softmax(3),
        )

    def _compute_cluster_log_likelihood(self, clusters: _Clusters) -> Tensor:
        """Return each step's log-likelihood (batch, chain, step, cluster) under each cluster."""
        is_excluded = ~clusters.centroids.any(3)[:, :, None] & self.observations.valid[:, None, :, None]
        similarity = self.weighted_embeddings @ clusters.centroids.mT
        similarity.masked_fill_(is_excluded, _EMPTY_CLUSTER_SIMILARITY)
        identity_score = self.speaker_scores @ clusters.speaker_posterior.mT
        log_likelihood = similarity.mul_(self.parameters.concentration)
        return log_likelihood.add_(identity_score, alpha=self.parameters.identity_weight)


def _compute_count_log_likelihood(observations: Observations) -> Tensor:
    """Return each step's log-likelihood (batch, step, 3) of zero, one and two simultaneous speakers."""
    speech = observations.speech_probability.clamp(*_SPEECH_PROBABILITY_RANGE)
    overlap = observations.overlap_probability.clamp(*_OVERLAP_PROBABILITY_RANGE)
    likelihoods = [
        (1 - speech) / _PAUSE_PRIOR,
        speech * (1 - overlap) / _SINGLE_SPEAKER_PRIOR,
        speech * overlap / _OVERLAP_PRIOR,
    ]
    return torch.stack(likelihoods, 2).log().where(observations.valid[..., None], 0)


def align_chain_labels(activity: Tensor, step_weight: Tensor) -> tuple[Tensor, Tensor]:
    """Resolve label switching: map every chain's clusters to those of the chain that agrees best with the others.

    Args:
        activity: (batch, chain, step, cluster): each chain's mean speaker activity.
        step_weight: (batch, step).

    Returns:
        The aligned activity (batch, step, cluster) averaged over chains, and the new labels (batch, chain, cluster).
    """
    batch_size, chain_count, _, cluster_count = activity.shape
    flat_activity = activity.transpose(1, 2).flatten(2)
    cooccurrence = (flat_activity * step_weight[..., None]).mT @ flat_activity
    cooccurrence = cooccurrence.view(batch_size, chain_count, cluster_count, chain_count, cluster_count)
    agreement = cooccurrence.amax(4).sum(2)  # (batch, chain, chain)
    medoid_chain = (agreement + agreement.mT).sum(2).argmax(1)
    label_map = cooccurrence[torch.arange(batch_size, device=activity.device), :, :, medoid_chain].argmax(3)
    relabeling = torch.eye(cluster_count, device=activity.device)[label_map]
    return (activity @ relabeling).clamp_max_(1).mean(1), label_map
