"""Vector quantization: randomly initialized k-means, and the splitting algorithm of Linde, Buzo and Gray (LBG)."""

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.inference.products import apply_linear
from speechmc.inference.randomness import Randomness

_POINTS_PER_TILE = 2048  # keeps the distance matrix in the CPU cache
_VECTOR_LANES = 32  # float32 values that torch's CPU reductions process at once
_POWER_ITERATIONS = 2  # to estimate a cluster's principal axis
_SPLIT_OFFSET = 0.1  # relative to the cluster's RMS radius
_INTERMEDIATE_ITERATIONS = 2  # Lloyd iterations after each LBG split but the last


def find_nearest_centroid(points: Tensor, centroids: Tensor) -> Tensor:
    """Return the index (point,) of the nearest of `centroids` (cluster, feature) to `points` (point, feature)."""
    bias = -0.5 * centroids.square().sum(1)
    return torch.cat([_find_row_maxima(apply_linear(tile, centroids, bias)) for tile in points.split(_POINTS_PER_TILE)])


def _find_row_maxima(scores: Tensor) -> Tensor:
    """Return `scores.argmax(1)`, up to ties. On a CPU only `amax` is vectorized, so it first reduces long rows."""
    column_count = scores.shape[1]
    if column_count % _VECTOR_LANES or column_count <= 2 * _VECTOR_LANES:
        return scores.max(1).indices
    groups = scores.unflatten(1, (-1, _VECTOR_LANES))  # (row, group, lane)
    lane = groups.amax(1).max(1).indices
    group = groups.gather(2, lane[:, None, None].expand(-1, groups.shape[1], 1)).max(1).indices[:, 0]
    return group * _VECTOR_LANES + lane


class Partition:
    """Weighted points, sorted by cluster. Unlike those of `index_add_` on CUDA, its sums are deterministic.

    Args:
        labels: (point,): cluster indices below `cluster_count`.
        weight: (point,).
        cluster_count: The number of clusters.

    Attributes:
        cluster_weight: (cluster,): the total weight of each cluster's points.
    """

    def __init__(self, labels: Tensor, weight: Tensor, cluster_count: int) -> None:
        sorted_labels, self._order = labels.sort(stable=True)
        self._offsets = torch.searchsorted(sorted_labels, torch.arange(cluster_count, device=labels.device))
        self._sorted_weight = weight.index_select(0, self._order)
        self.cluster_weight = F.embedding_bag(self._order, weight[:, None], self._offsets, mode="sum")[:, 0]

    def compute_sums(self, values: Tensor) -> Tensor:
        """Return the weighted sums (cluster, ...) of `values` (point, ...)."""
        rows = values.flatten(1).contiguous()
        sums = F.embedding_bag(self._order, rows, self._offsets, mode="sum", per_sample_weights=self._sorted_weight)
        return sums.unflatten(1, values.shape[1:])

    def compute_means(self, values: Tensor) -> Tensor:
        """Return the weighted means (cluster, feature) of `values` (point, feature); zero for an empty cluster."""
        return self.compute_sums(values) / self.cluster_weight.clamp_min(1e-20)[:, None]


def compute_cluster_means(values: Tensor, labels: Tensor, weight: Tensor, cluster_count: int) -> tuple[Tensor, Tensor]:
    """Average `values` within each cluster.

    Args:
        values: (point, feature).
        labels: (point,): cluster indices below `cluster_count`.
        weight: (point,).
        cluster_count: The number of clusters.

    Returns:
        The weighted means (cluster, feature), which are zero for an empty cluster, and the total weights (cluster,).
    """
    partition = Partition(labels, weight, cluster_count)
    return partition.compute_means(values), partition.cluster_weight


def run_lloyd(points: Tensor, weight: Tensor, centroids: Tensor, iteration_count: int) -> tuple[Tensor, Tensor]:
    """Refine `centroids` by Lloyd's algorithm. An empty cluster retains its centroid.

    Args:
        points: (point, feature).
        weight: (point,).
        centroids: (cluster, feature): the initial values.
        iteration_count: At least 1.

    Returns:
        The centroids (cluster, feature), and the labels (point,) from which they were computed.
    """
    for _ in range(iteration_count):
        labels = find_nearest_centroid(points, centroids)
        means, cluster_weight = compute_cluster_means(points, labels, weight, len(centroids))
        centroids = torch.where(cluster_weight[:, None] > 0, means, centroids)
    return centroids, labels


def run_kmeans(
    points: Tensor, weight: Tensor, cluster_count: int, iteration_count: int, randomness: Randomness
) -> Tensor:
    """Return k-means labels (point,) below `cluster_count`.

    Args:
        points: (point, feature).
        weight: (point,). The initial centroids are points sampled without replacement in proportion to it.
        cluster_count: The maximum number of clusters.
        iteration_count: The number of Lloyd iterations.
        randomness: The source of random numbers.
    """
    perturbed_log_weight = weight.log() + randomness.gumbel(len(points))
    seed_indices = perturbed_log_weight.topk(min(cluster_count, len(points))).indices
    _, labels = run_lloyd(points, weight, points[seed_indices], iteration_count)
    return labels


def run_lbg(points: Tensor, weight: Tensor, cluster_count: int, iteration_count: int = 6) -> tuple[Tensor, Tensor]:
    """Build a codebook by repeatedly splitting the clusters of highest distortion and refining all centroids.

    Args:
        points: (point, feature).
        weight: (point,).
        cluster_count: The codebook size.
        iteration_count: The number of Lloyd iterations after the last split.

    Returns:
        The centroids (cluster, feature) and the labels (point,).
    """
    labels = torch.zeros(len(points), dtype=torch.long, device=points.device)
    centroids, _ = compute_cluster_means(points, labels, weight, 1)
    while len(centroids) < cluster_count:
        split_count = min(max(1, len(centroids) // 2), cluster_count - len(centroids))
        centroids = _split_clusters(points, weight, centroids, labels, split_count)
        lloyd_iterations = iteration_count if len(centroids) == cluster_count else _INTERMEDIATE_ITERATIONS
        centroids, labels = run_lloyd(points, weight, centroids, lloyd_iterations)
    return centroids, labels


def _split_clusters(points: Tensor, weight: Tensor, centroids: Tensor, labels: Tensor, split_count: int) -> Tensor:
    """Return `centroids` with the `split_count` of highest distortion each split along its principal axis."""
    partition = Partition(labels, weight, len(centroids))
    residual = points - centroids.index_select(0, labels)
    variance = partition.compute_means(residual.square())
    distortion = variance.sum(1) * partition.cluster_weight
    split_indices = distortion.topk(split_count).indices
    direction = variance.sqrt()
    for _ in range(_POWER_ITERATIONS):
        projection = direction.index_select(0, labels).mul_(residual).sum(1, keepdim=True)
        direction = F.normalize(partition.compute_means(residual * projection), dim=1)
    radius = variance.sum(1, keepdim=True).sqrt()
    offset = (_SPLIT_OFFSET * direction * radius)[split_indices]
    return torch.cat([centroids.index_add(0, split_indices, offset), centroids[split_indices] - offset])
