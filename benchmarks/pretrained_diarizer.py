"""The peer of calls.py: pyannote's segmentation 3.0, a speaker encoder, and agglomerative clustering.

The network finds up to three local speakers in each window. Each is embedded from their single-speaker frames, the
embeddings are clustered, and the windows vote on who speaks in each frame.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from scipy.cluster import hierarchy
from torch import Tensor

from speechmc import Turn
from speechmc.batching.transfers import HOST
from speechmc.dsp.stft import RATE
from speechmc.speakers.onnx_encoder import OnnxModel

SEGMENTATION_REPOSITORY = "onnx-community/pyannote-segmentation-3.0"
SEGMENTATION_FILE = "onnx/model.onnx"

# The network's geometry, and the local speakers (class, speaker) of its output classes.
_WINDOW_SAMPLES = 10 * RATE
_FRAME_SAMPLES = 270
_FRAME_OFFSET_SAMPLES = 360  # a frame is centred in a receptive field of 991 samples
_CLASS_SPEAKERS = np.array([[0, 0, 0], [1, 0, 0], [0, 1, 0], [0, 0, 1], [1, 1, 0], [1, 0, 1], [0, 1, 1]], bool)

_HOP_FRAMES = 148  # 2.5 s, so four windows vote on a frame
_MIN_EMBEDDED_FRAMES = 12  # 0.2 s; a local speaker with less speech gets no embedding and no vote
_ENROLLMENT_SEGMENT_SAMPLES = 6 * RATE


class Thresholds(NamedTuple):
    """The parameters of `cluster_speakers`."""

    cluster_distance: float  # the mean cosine distance up to which clusters are merged
    min_cluster_seconds: float  # a cluster with less speech joins the most similar larger one
    max_pause_seconds: float  # a shorter pause does not end a turn
    name_similarity: float  # the cosine from which a cluster gets an enrolled name


class Analysis(NamedTuple):
    """The networks' outputs for one recording, which do not depend on the thresholds."""

    frames: list[NDArray[np.intp]]  # of each local speaker: the frames of the recording in which they are active
    embeddings: NDArray[np.floating]  # (local speaker, dimension), of unit length
    speaker_count: NDArray[np.floating]  # (frame,): the mean over the windows
    window_count: NDArray[np.floating]  # (frame,): of the windows that cover the frame


class PretrainedDiarizer:
    """Runs the two networks on the CPU. Without a `segmentation_path`, that model is downloaded from the hub."""

    def __init__(self, encoder_path: Path, segmentation_path: Path | None = None) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        model_path = segmentation_path or hf_hub_download(SEGMENTATION_REPOSITORY, SEGMENTATION_FILE)
        self._segmentation = onnxruntime.InferenceSession(model_path, options, ["CPUExecutionProvider"])
        self._encoder = OnnxModel(encoder_path, HOST)

    def analyse_recording(self, waveform: Tensor) -> Analysis:
        """Segment `waveform` (sample,) at 16 kHz, and embed each local speaker."""
        frame_count = len(waveform) // _FRAME_SAMPLES
        padded = F.pad(waveform, (0, _WINDOW_SAMPLES + _HOP_FRAMES * _FRAME_SAMPLES))
        frame_audio = padded[_FRAME_OFFSET_SAMPLES:].unfold(0, _FRAME_SAMPLES, _FRAME_SAMPLES)
        count_sum = np.zeros(frame_count)
        window_count = np.zeros(frame_count)
        frames = []
        embeddings = []
        for first_frame in range(0, frame_count, _HOP_FRAMES):
            activity = self._segment_window(padded[first_frame * _FRAME_SAMPLES :][:_WINDOW_SAMPLES])
            activity = activity[: frame_count - first_frame]
            count_sum[first_frame : first_frame + len(activity)] += activity.sum(1)
            window_count[first_frame : first_frame + len(activity)] += 1
            for is_active in activity.T:
                is_solo = is_active & (activity.sum(1) == 1)
                is_embedded = is_solo if is_solo.sum() >= _MIN_EMBEDDED_FRAMES else is_active
                if is_embedded.sum() >= _MIN_EMBEDDED_FRAMES:
                    speech = frame_audio[first_frame + np.flatnonzero(is_embedded)].flatten()
                    embeddings.append(F.normalize(self._encoder(speech[None]))[0].numpy())
                    frames.append(first_frame + np.flatnonzero(is_active))
            if first_frame + len(activity) == frame_count:
                break
        return Analysis(frames, np.array(embeddings), count_sum / window_count, window_count)

    def embed_speaker(self, speech: Tensor) -> Tensor:
        """Return the unit mean embedding of equal segments of one speaker's `speech` (sample,) at 16 kHz."""
        segment_length = len(speech) // max(1, len(speech) // _ENROLLMENT_SEGMENT_SAMPLES)
        segments = speech.unfold(0, segment_length, segment_length)
        return F.normalize(F.normalize(self._encoder(segments)).mean(0), dim=0)

    def _segment_window(self, window: Tensor) -> NDArray[np.bool_]:
        """Return the activity (frame, local speaker) in `window` (sample,)."""
        (logits,) = self._segmentation.run(None, {self._segmentation.get_inputs()[0].name: window[None, None].numpy()})
        return _CLASS_SPEAKERS[logits[0].argmax(1)]


def cluster_speakers(analysis: Analysis, gallery: Mapping[str, Tensor], thresholds: Thresholds) -> list[Turn]:
    """Return the turns of one recording. Clusters that match the same embedding of `gallery` are merged."""
    if not analysis.frames:
        return []
    centroids = _find_centroids(analysis, thresholds)
    labels = [f"guest-{index + 1}" for index in range(len(centroids))]
    if gallery:
        names = list(gallery)
        for index, similarity in enumerate(centroids @ torch.stack(list(gallery.values())).numpy().T):
            if similarity.max() >= thresholds.name_similarity:
                labels[index] = names[similarity.argmax()]

    speakers = list(dict.fromkeys(labels))
    votes = np.zeros((len(speakers), len(analysis.speaker_count)))
    for frames, cluster in zip(analysis.frames, (analysis.embeddings @ centroids.T).argmax(1)):
        votes[speakers.index(labels[cluster]), frames] += 1
    rank = (-votes).argsort(0, kind="stable").argsort(0)
    activity = (rank < np.floor(analysis.speaker_count + 0.5)) & (votes > 0)
    return sorted(
        turn
        for speaker, is_active in zip(speakers, activity)
        for turn in _extract_turns(is_active, speaker, thresholds.max_pause_seconds)
    )


def _find_centroids(analysis: Analysis, thresholds: Thresholds) -> NDArray[np.floating]:
    """Return the unit centroids (cluster, dimension) of the clusters with enough speech, or of the largest."""
    clusters = np.ones(1, int)
    if len(analysis.embeddings) > 1:
        tree = hierarchy.linkage(analysis.embeddings, "average", "cosine")
        clusters = hierarchy.fcluster(tree, thresholds.cluster_distance, "distance")
    frame_seconds = _FRAME_SAMPLES / RATE / analysis.window_count
    seconds = np.array([frame_seconds[frames].sum() for frames in analysis.frames])
    weights = np.where(np.unique(clusters)[:, None] == clusters, seconds, 0)  # (cluster, local speaker)
    cluster_seconds = weights.sum(1)
    centroids = (
        weights[cluster_seconds >= min(thresholds.min_cluster_seconds, cluster_seconds.max())] @ analysis.embeddings
    )
    return centroids / np.linalg.norm(centroids, axis=1, keepdims=True)


def _extract_turns(is_active: NDArray[np.bool_], speaker: str, max_pause_seconds: float) -> list[Turn]:
    edges = np.flatnonzero(np.diff(is_active, prepend=False, append=False))
    turns: list[Turn] = []
    for start, end in ((edges * _FRAME_SAMPLES + _FRAME_OFFSET_SAMPLES) / RATE).reshape(-1, 2).tolist():
        if turns and start - turns[-1].end <= max_pause_seconds:
            turns[-1] = turns[-1]._replace(end=end)
        else:
            turns.append(Turn(start, end, speaker))
    return turns
