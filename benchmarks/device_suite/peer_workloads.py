"""The jobs that run the peers. Like speechmc's, the networks take audio on the host and return results there."""

import importlib
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

import ar_frames
import numpy as np
import torch
from common import BenchmarkData
from torch import Tensor

from device_suite.cases import Case
from device_suite.job import Job, Score, UnavailablePeerError
from device_suite.workloads import make_clips
from speechmc.audio.stream import Samples
from speechmc.batching.device import resolve_device
from speechmc.dsp.stft import RATE
from speechmc.speakers.onnx_encoder import OnnxModel

_CONV_TASNET_BATCH_SIZES = {"cpu": 1, "cuda": 32}  # a CPU's cache holds the activations of at most one clip
_CHECKED_FRAME_COUNT = 4


def make_peer_job(case: Case, data: BenchmarkData, campplus_path: Path | None) -> Job:
    """Return the job of the peer in `case`, on inputs from `data`. CAM++ is the ONNX file `campplus_path`.

    Raises:
        UnavailablePeerError: If the peer cannot run on the device of `case`.
    """
    clips, _ = make_clips(data, case.size)
    device = resolve_device(case.device)
    factories: dict[str, Callable[[list[Samples], torch.device], Job]] = {
        "CAM++": partial(_make_campplus_job, path=campplus_path),
        "Conv-TasNet": _make_conv_tasnet_job,
        "JAX simulation smoother": _make_smoother_job,
    }
    return factories[case.workload.method](clips, device)


def _import_peer(module_name: str) -> ModuleType:
    try:
        return importlib.import_module(module_name)
    except (ImportError, OSError) as error:  # torchaudio raises OSError beside another build of torch
        raise UnavailablePeerError(f"cannot import {module_name}: {error}") from error


def _stack_clips(clips: list[Samples]) -> Tensor:
    """Return `clips` as one batch (clip, sample), in which a shorter clip is looped."""
    length = max(map(len, clips))
    return torch.from_numpy(np.stack([np.resize(clip, length) for clip in clips]))


def _make_campplus_job(clips: list[Samples], device: torch.device, path: Path | None) -> Job:
    if path is None:
        raise UnavailablePeerError("pass its ONNX file as --campplus")
    providers = _import_peer("onnxruntime").get_available_providers()
    if device.type == "cuda" and "CUDAExecutionProvider" not in providers:
        raise UnavailablePeerError("onnxruntime cannot use CUDA; install onnxruntime-gpu")
    model = OnnxModel(path, device)
    waveforms = _stack_clips(clips)
    return Job(lambda: model(waveforms.to(device)), lambda _: Score(waveforms.numel() / RATE))


def _make_conv_tasnet_job(clips: list[Samples], device: torch.device) -> Job:
    """Run torchaudio's default architecture at 16 kHz, with random weights."""
    model = _import_peer("torchaudio.models").ConvTasNet().to(device).eval()
    waveforms = _stack_clips(clips)[:, None]

    @torch.inference_mode()
    def separate_clips() -> list[Tensor]:
        return [model(batch.to(device)).cpu() for batch in waveforms.split(_CONV_TASNET_BATCH_SIZES[device.type])]

    return Job(separate_clips, lambda _: Score(waveforms.numel() / RATE))


def _make_smoother_job(clips: list[Samples], device: torch.device) -> Job:
    """Draw the frames of `clips`, which stay on the device, after checking the posterior mean against speechmc's."""
    # By default JAX reserves three quarters of every GPU, which other cases share.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["JAX_PLATFORMS"] = device.type
    if device.type == "cpu" and sys.platform == "linux":  # XLA starts a thread for each core that the process may use
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: torch.get_num_threads()])
    jax = _import_peer("jax")
    try:
        jax.devices()
    except (RuntimeError, AssertionError) as error:  # JAX raises either, depending on which plug-ins it finds
        raise UnavailablePeerError(f"JAX has no {device.type} backend") from error
    from device_suite.jax_smoother import draw_signals

    frames, coefficients = (values.float() for values in ar_frames.split_into_frames(clips))
    draw_frames = partial(draw_signals, jax.device_put(frames.numpy()), jax.device_put(coefficients.numpy()))
    checked = slice(_CHECKED_FRAME_COUNT)
    mean = draw_signals(frames[checked].numpy(), coefficients[checked].numpy(), None)
    ar_frames.check_posterior_mean(torch.tensor(np.asarray(mean)), frames[checked], coefficients[checked])
    key = jax.random.key(0)
    return Job(lambda: draw_frames(key).block_until_ready(), lambda _: Score(frames.numel() / RATE))
