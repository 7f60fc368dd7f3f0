"""The adapter that runs any function or torch module as a method of a sweep. docs/extending.md has examples."""

import inspect
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.batching.transfers import collate_tensors
from speechmc.diarization.labeling import IDENTIFICATION_THRESHOLD
from speechmc.dsp.stft import RATE
from speechmc.engine.sampling import DrawsCallback
from speechmc.errors import SettingsError
from speechmc.evaluation.methods import Predictions
from speechmc.evaluation.trials import MixedBatch, Trial
from speechmc.library import Library
from speechmc.pipeline.output_directory import Row
from speechmc.results import Turn

_INPUT_PEAK = 0.5  # of each waveform that a baseline receives; full scale is 1
_MAX_TOTAL_PROBABILITY = 1.001  # allows for rounding; values with a larger sum are scores
_MAX_LENGTH_ERROR = RATE // 10  # samples by which an output may differ from its input
_MAX_DESCRIBED_ITEMS = 3  # of an invalid output, in the error message


class Baseline:
    """A user's callable. Its return type selects the metrics.

    It may return a waveform, two waveforms, a speaker name, `{name: probability}` or a list of turns.

    Args:
        name: The key of its entry in the `define` setting.
        target: A function, or a class whose instances are callable, with its configured arguments bound.
        task: The sweep's `task` setting.
        library: The enrolled speakers. `target` receives it if it has a parameter `library`.
        device: Where a torch module runs, and where the estimates are returned.
    """

    def __init__(self, name: str, target: partial[Any], task: str, library: Library, device: torch.device) -> None:
        self.name = name
        self.task = task
        self.device = device
        self.enrolled_names = set(library.names)
        bound_target = partial(target, library=library) if _has_parameter(target, "library") else target
        self.model: Callable[..., Any] = bound_target() if inspect.isclass(target.func) else bound_target
        if isinstance(self.model, torch.nn.Module):
            self.model = self.model.to(device).eval()

    def predict_batch(
        self, trials: Sequence[Trial], batch: MixedBatch, trace: DrawsCallback | None = None
    ) -> Predictions:
        """Call the model once per trial. A baseline has no traces, so `trace` is ignored."""
        scale = batch.audio.abs().amax(1, keepdim=True).clamp_min(1e-9) / _INPUT_PEAK  # (trial, 1)
        outputs = [
            self._call_model(waveform[:length], trial)
            for waveform, length, trial in zip(batch.audio / scale, batch.lengths, trials)
        ]
        if self.task == "converse":
            return Predictions(turns=[self._parse_turns(output) for output in outputs])
        has_true_speakers = bool(trials[0].clips[0].speaker)  # a premixed corpus has none
        if self.task == "identify" or (has_true_speakers and isinstance(outputs[0], str | Mapping)):
            identifications = [self._parse_identification(output, trial) for output, trial in zip(outputs, trials)]
            return Predictions(identifications=identifications)
        source_count = batch.sources.shape[1]
        waveforms = [
            self._parse_waveforms(output, source_count, length) for output, length in zip(outputs, batch.lengths)
        ]
        estimates = collate_tensors(waveforms, self.device)
        if not estimates.isfinite().all():
            self._raise_invalid_output("finite samples", "NaN or infinity")
        return Predictions(estimates=estimates * scale[:, None], is_ordered=False)

    def _call_model(self, waveform: Tensor, trial: Trial) -> Any:
        """Pass a module a tensor (1, sample) on the device, and any other callable an array (sample,)."""
        if isinstance(self.model, torch.nn.Module):
            extra_arguments = [RATE] if _has_parameter(self.model.forward, "sample_rate") else []
            with torch.no_grad():
                return self.model(waveform[None].clone(), *extra_arguments)
        samples = waveform.cpu().numpy().copy()
        if _has_parameter(self.model, "speakers"):
            return self.model(samples, RATE, speakers=[clip.speaker for clip in trial.clips])
        return self.model(samples, RATE)

    def _parse_turns(self, output: Any) -> list[Turn]:
        """Validate the turns of one conversation. There may be none."""
        expected = "a list of (start, end, label), with finite start <= end"
        if isinstance(output, str | Mapping):
            self._raise_invalid_output(expected, _describe_output(output))
        try:
            turns = [Turn(float(start), float(end), str(label)) for start, end, label, *_ in output]
        except (TypeError, ValueError):
            self._raise_invalid_output(expected, _describe_output(output))
        for turn in turns:
            if not -math.inf < turn.start <= turn.end < math.inf:
                self._raise_invalid_output(expected, _describe_output(turn[:3]))
        return turns

    def _parse_identification(self, output: Any, trial: Trial) -> Row:
        """Convert a name, scores or probabilities to the identification columns of trials.csv."""
        if not isinstance(output, str) and not _is_score_mapping(output):
            self._raise_invalid_output("a name or {name: probability}", _describe_output(output))
        returned_names = set(output if isinstance(output, Mapping) else [output])
        unknown_names = returned_names - self.enrolled_names - {None}
        if unknown_names:
            raise SettingsError(f"define.{self.name} returned the name {unknown_names.pop()!r}, which is not enrolled")
        if not isinstance(output, Mapping):
            return {"closest": output}
        closest = max(output, key=output.__getitem__)
        if not all(0 <= value <= 1 for value in output.values()) or sum(output.values()) > _MAX_TOTAL_PROBABILITY:
            return {"closest": closest}  # the values are scores, not probabilities
        probability = float(output[closest])
        target_clip = trial.clips[0]
        return {
            "closest": closest,
            "speaker": closest if probability >= IDENTIFICATION_THRESHOLD else None,
            "probability": probability,
            "posterior": float(output.get(target_clip.speaker, 0)) if target_clip.enrolled else None,
        }

    def _parse_waveforms(self, output: Any, source_count: int, length: int) -> Tensor:
        """Validate `output`, and pad or trim it to (source_count, length) on the device."""
        expected = f"samples of the shape {(source_count, length)}"
        try:
            waveforms = _convert_to_tensor(output)
        except (TypeError, ValueError, RuntimeError):
            self._raise_invalid_output(expected, _describe_output(output))
        has_source_count = waveforms.ndim > 0 and waveforms.numel() == source_count * waveforms.shape[-1]
        if not has_source_count or abs(waveforms.shape[-1] - length) > _MAX_LENGTH_ERROR:
            self._raise_invalid_output(expected, _describe_output(output))
        padding = length - waveforms.shape[-1]
        return F.pad(waveforms.reshape(source_count, -1).float(), (0, padding)).to(self.device)

    def _raise_invalid_output(self, expected: str, actual: str) -> NoReturn:
        raise SettingsError(f"define.{self.name} must return {expected} for task={self.task}, got {actual}")


def _convert_to_tensor(output: Any) -> Tensor:
    """Convert a tensor, an array, or a list or a tuple of either."""
    if isinstance(output, Tensor):
        return output.detach()
    if isinstance(output, list | tuple) and all(isinstance(item, Tensor) for item in output):
        return torch.stack(list(output)).detach()
    return torch.from_numpy(np.array(output, np.float32))


def _is_score_mapping(output: object) -> bool:
    """Return whether `output` is a nonempty mapping to numbers, none of which is NaN."""
    if not isinstance(output, Mapping) or not output:
        return False
    try:
        return not any(math.isnan(value) for value in output.values())
    except (TypeError, ValueError):
        return False


def _describe_output(output: object) -> str:
    """Describe `output` in a short line, with arrays replaced by their shapes."""
    if isinstance(output, Tensor | np.ndarray):
        return f"an array of the shape {tuple(output.shape)}"
    if isinstance(output, tuple | list) and any(isinstance(item, Tensor | np.ndarray) for item in output):
        descriptions = [_describe_output(item) for item in output[:_MAX_DESCRIBED_ITEMS]]
        return f"a {type(output).__name__} of {len(output)} items: {', '.join(descriptions)}"
    return reprlib.repr(output)


def _has_parameter(function: Callable[..., object], name: str) -> bool:
    return name in inspect.signature(function).parameters
