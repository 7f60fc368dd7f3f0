"""Seeding and merging speaker clusters. These moves run during burn-in, and are not part of the target density."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.inference.randomness import invert_cdf

MIN_CLUSTER_SECONDS = 1.25  # a cluster with less speech is indistinguishable from an outlying turn of another
_SEED_WINDOW_STEPS = 9  # a seed is the mean embedding of this many consecutive steps
_SEED_DISTANCE_EXPONENT = 4  # a step's seeding probability grows with this power of its cosine distance
_EMPTY_CLUSTER_SECONDS = 1e-3
_MAX_SIMILARITY = 2  # the attenuation correction is unbounded for short clusters
_SHORT_CLUSTER_BONUS = 3.0  # added to the similarities of clusters below MIN_CLUSTER_SECONDS, so that they merge first


class ClusteringParameters(NamedTuple):
    """The model of within-speaker variation of the embeddings in a recording. scripts/fit_turns.py fits it."""

    # The log-likelihood of a speech step, per unit of cosine similarity with a centroid.
    concentration: float
    # The log-likelihood of a step, per nat of its score for the enrolled speaker that the cluster is identified as.
    identity_weight: float
    # Two clusters of unlimited duration are one speaker if their cosine similarity exceeds this.
    merge_threshold: float
    # The speech duration at which noise accounts for half of the squared norm of a cluster's mean.
    attenuation_seconds: float
    # Added to `merge_threshold` during burn-in, since identification may still separate two clusters.
    burn_in_margin: float
    # Added to the similarity of two clusters that are identified as one speaker, and subtracted for two speakers.
    identity_merge_weight: float

    def compute_similarity(self, gram_matrix: Tensor, seconds: Tensor) -> Tensor:
        """Return the cosine similarities (..., cluster, cluster) of clusters, corrected for attenuation.

        Args:
            gram_matrix: (..., cluster, cluster): the inner products of the clusters' summed embeddings.
            seconds: (..., cluster): their speech durations.
        """
        squared_norm = gram_matrix.diagonal(0, -2, -1)
        signal_norm = (squared_norm * seconds / (seconds + self.attenuation_seconds) + 1e-12).sqrt()
        return gram_matrix / (signal_norm[..., None] * signal_norm[..., None, :])


def seed_centroids(embeddings: Tensor, step_weight: Tensor, centroids: Tensor, uniform: Tensor) -> Tensor:
    """Replace each zero centroid by a window that is far from all other centroids, as in k-means++ seeding.

    Args:
        embeddings: (batch, step, dimension).
        step_weight: (batch, step).
        centroids: (batch, chain, cluster, dimension): unit vectors, or zero for an empty cluster.
        uniform: (batch, chain, cluster).
    """
    window_means = F.avg_pool1d(
        (embeddings * step_weight[..., None]).mT, _SEED_WINDOW_STEPS, 1, _SEED_WINDOW_STEPS // 2
    )
    window_means = F.normalize(window_means.mT, dim=2)
    max_similarity = (window_means[:, None] @ centroids.mT).amax(3).clamp_min(0)
    squared_weight = step_weight[:, None].square()
    min_seed_weight = torch.where(step_weight[:, None] > 0, 1e-20, 0.0)
    new_centroids = []
    for centroid, quantile in zip(centroids.unbind(2), uniform.split(1, 2)):
        seed_weight = (1 - max_similarity) ** _SEED_DISTANCE_EXPONENT * squared_weight + min_seed_weight
        seed = window_means.take_along_dim(invert_cdf(seed_weight.cumsum(2), quantile), 1)
        new_centroid = torch.where(centroid.any(2, keepdim=True), centroid, seed)
        new_centroids.append(new_centroid)
        max_similarity = max_similarity.maximum(new_centroid @ window_means.mT)
    return torch.stack(new_centroids, 2)


def merge_clusters(
    embedding_sums: Tensor,
    seconds: Tensor,
    parameters: ClusteringParameters,
    min_speakers: Tensor,
    max_speakers: Tensor,
    speaker_posterior: Tensor,
) -> Tensor:
    """Run agglomerative clustering: repeatedly merge the two most similar clusters.

    Args:
        embedding_sums: (batch, chain, cluster, dimension): the sum of each cluster's embeddings.
        seconds: (batch, chain, cluster): each cluster's speech duration.
        parameters: The merge threshold and the similarity model.
        min_speakers: (batch,): merging stops at this number of clusters.
        max_speakers: (batch,): merging continues, whatever the threshold, down to this number of clusters.
        speaker_posterior: (batch, chain, cluster, speaker): each cluster's posterior over the enrolled speakers.

    Returns:
        The binary assignment matrix (batch, chain, new cluster, old cluster).
    """
    cluster_count = seconds.shape[2]
    identity = torch.eye(cluster_count, device=embedding_sums.device)
    gram_matrix = embedding_sums @ embedding_sums.mT
    assignment = identity.expand_as(gram_matrix)
    for _ in range(cluster_count - 1):
        merged_seconds = (assignment @ seconds[..., None])[..., 0]
        merged_gram_matrix = assignment @ gram_matrix @ assignment.mT
        merged_posterior = assignment @ (speaker_posterior * seconds[..., None]) / (merged_seconds[..., None] + 1e-6)
        merge_scores = _score_merges(merged_gram_matrix, merged_seconds, merged_posterior, parameters)

        is_nonempty = merged_seconds > _EMPTY_CLUSTER_SECONDS
        is_mergeable = is_nonempty[..., None] & is_nonempty[..., None, :] & (identity == 0)
        best_score, pair_index = merge_scores.where(is_mergeable, -torch.inf).flatten(2).max(2)
        nonempty_count = is_nonempty.sum(2)
        is_accepted = (best_score > parameters.merge_threshold) & (nonempty_count > min_speakers[:, None])
        should_merge = is_accepted | (nonempty_count > max_speakers[:, None])

        target_one_hot = identity[pair_index // cluster_count]
        source_one_hot = identity[pair_index % cluster_count].where(should_merge[..., None], 0)
        source_row = source_one_hot[..., None, :] @ assignment
        assignment = assignment + (target_one_hot - source_one_hot)[..., None] * source_row
    return assignment


def _score_merges(
    gram_matrix: Tensor, seconds: Tensor, speaker_posterior: Tensor, parameters: ClusteringParameters
) -> Tensor:
    """Return the score (batch, chain, cluster, cluster) of each merge, on the scale of `merge_threshold`."""
    similarity = parameters.compute_similarity(gram_matrix, seconds).clamp_max(_MAX_SIMILARITY)
    enrolled_probability = speaker_posterior.sum(3, keepdim=True)
    # P(the same enrolled speaker) - P(two different enrolled speakers)
    agreement = 2 * speaker_posterior @ speaker_posterior.mT - enrolled_probability * enrolled_probability.mT
    is_short = seconds < MIN_CLUSTER_SECONDS
    bonus = torch.where(is_short[..., None] | is_short[..., None, :], _SHORT_CLUSTER_BONUS, 0.0)
    return similarity + parameters.identity_merge_weight * agreement + bonus
