"""Running a speaker encoder in ONNX format with onnxruntime."""

import logging
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.dsp import mel, stft
from speechmc.errors import SettingsError, SetupError

MISSING_EXTRA_MESSAGE = 'an encoder needs onnxruntime and huggingface_hub: pip install ".[encoder]" in a clone'

# Kaldi's filterbank options, as WeSpeaker sets them.
_FBANK_MEL_COUNT = 80
_FBANK_LOW_HZ = 20
_PREEMPHASIS = 0.97
_INT16_SCALE = 2**15

_CPU_BATCH_SIZE = 16  # a larger batch only costs memory
_CUDA_BATCH_SIZE = 256
_CUDA_PROVIDER = "CUDAExecutionProvider"
_LOG_SEVERITY_FATAL = 4  # onnxruntime would otherwise print each error that it also raises
_DTYPES = {"tensor(float)": torch.float32, "tensor(float16)": torch.float16, "tensor(double)": torch.float64}
# From onnxruntime's arena allocator, the C++ runtime, CUDA, and cuBLAS or cuDNN.
_OUT_OF_MEMORY_MESSAGES = ("Failed to allocate memory", "bad_alloc", "bad allocation", "out of memory", "ALLOC_FAILED")

_logger = logging.getLogger(__name__)


class OnnxModel:
    """A model from waveforms or Kaldi filterbanks to embeddings, with any batch size and floating-point type.

    Args:
        path: The ONNX file.
        device: Where the model runs, if onnxruntime supports that device.
    """

    def __init__(self, path: Path, device: torch.device) -> None:
        self._path = path
        self._session = _create_session(path, device)
        inputs = self._session.get_inputs()
        if len(inputs) != 1 or not _is_supported_shape(inputs[0].shape):
            raise SettingsError(f"{path} must take one input of any length: (batch, frame, 80) or (batch, sample)")
        self._input = inputs[0]
        self._output = self._session.get_outputs()[0]
        if self._input.type not in _DTYPES or self._output.type not in _DTYPES:
            raise SettingsError(
                f"{path} must take and return float16, float or double, got {self._input.type} and {self._output.type}"
            )
        uses_cuda = _CUDA_PROVIDER in self._session.get_providers()
        if device.type == "cuda" and not uses_cuda:
            _logger.warning(
                "speechmc: warning: the encoder runs on the CPU, because onnxruntime cannot use CUDA;"
                " replace the package onnxruntime with onnxruntime-gpu"
            )
        self._has_fixed_batch = isinstance(self._input.shape[0], int)
        default_batch_size = _CUDA_BATCH_SIZE if uses_cuda else _CPU_BATCH_SIZE
        self._batch_size: int = self._input.shape[0] if self._has_fixed_batch else default_batch_size

    def __call__(self, waveforms: Tensor) -> Tensor:
        """Return embeddings (batch, dimension), on the CPU, of `waveforms` (batch, sample) at 16 kHz."""
        return torch.cat([self._embed_batch(batch) for batch in waveforms.split(self._batch_size)])

    def _embed_batch(self, waveforms: Tensor) -> Tensor:
        inputs = compute_kaldi_fbank(waveforms) if len(self._input.shape) == 3 else waveforms
        inputs = inputs.to("cpu", _DTYPES[self._input.type])
        if self._has_fixed_batch:
            inputs = inputs[torch.arange(self._batch_size) % len(inputs)]  # repeated rows fill a short batch
        output = self._run_session(inputs)
        if output.ndim < 2 or len(output) != len(inputs):
            raise SettingsError(
                f"{self._path} must return (batch, dimension), got {tuple(output.shape)}"
                f" for an input of shape {tuple(inputs.shape)}"
            )
        return output[: len(waveforms)].flatten(1)

    def _run_session(self, inputs: Tensor) -> Tensor:
        """Return the first output. A failed allocation is raised as torch's, so that the batcher halves its batch."""
        try:
            (output,) = self._session.run([self._output.name], {self._input.name: inputs.numpy()})
        except Exception as error:  # onnxruntime's errors share no base class
            if _is_out_of_memory(error):
                raise torch.OutOfMemoryError(describe_error(error)) from error
            raise SettingsError(
                f"{self._path} fails on an input of shape {tuple(inputs.shape)}: {describe_error(error)}"
            ) from error
        return torch.from_numpy(output)


def compute_kaldi_fbank(waveforms: Tensor) -> Tensor:
    """Return mean-normalized log mel energies (batch, frame, 80) of `waveforms` (batch, sample), as WeSpeaker does."""
    frames = (waveforms * _INT16_SCALE).unfold(1, mel.WINDOW, mel.HOP)
    frames = frames - frames.mean(2, keepdim=True)
    frames = frames - _PREEMPHASIS * F.pad(frames, (1, -1), "replicate")
    window = torch.hamming_window(mel.WINDOW, periodic=False, device=frames.device)
    filters = mel.make_mel_filters(_FBANK_MEL_COUNT, _FBANK_LOW_HZ, stft.RATE / 2).to(frames.device)
    energies = stft.power(torch.fft.rfft(frames * window, mel.FFT_SIZE)) @ filters
    log_energies = energies.clamp_min(torch.finfo().eps).log()
    return log_energies - log_energies.mean(1, keepdim=True)


def describe_error(error: BaseException) -> str:
    """Return the type and the message of `error` as one line."""
    return " ".join([f"{type(error).__name__}:", *str(error).split()])


def _is_supported_shape(shape: list[int | str | None]) -> bool:
    """Return whether `shape` is (batch, sample) or (batch, frame, 80), with a variable second axis."""
    return len(shape) >= 2 and not isinstance(shape[1], int) and shape[2:] in ([], [_FBANK_MEL_COUNT])


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or any(text in str(error) for text in _OUT_OF_MEMORY_MESSAGES)


def _create_session(path: Path, device: torch.device) -> Any:
    """Return an onnxruntime session for `path`, on `device` if the installed build supports it."""
    try:
        import onnxruntime
    except ImportError as error:
        raise SetupError(MISSING_EXTRA_MESSAGE) from error
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.log_severity_level = _LOG_SEVERITY_FATAL
    providers: list[Any] = ["CPUExecutionProvider"]
    if device.type == "cuda" and _CUDA_PROVIDER in onnxruntime.get_available_providers():
        # The default search benchmarks every convolution algorithm for each new input shape, and shapes vary.
        providers.insert(0, (_CUDA_PROVIDER, {"device_id": device.index or 0, "cudnn_conv_algo_search": "HEURISTIC"}))
    try:
        return onnxruntime.InferenceSession(path, options, providers)
    except Exception as error:  # onnxruntime's errors share no base class
        if _is_out_of_memory(error):
            raise SetupError(f"there is not enough memory to load {path}: {describe_error(error)}") from error
        raise SettingsError(f"{path} is damaged, or is not an ONNX model: {describe_error(error)}") from error
