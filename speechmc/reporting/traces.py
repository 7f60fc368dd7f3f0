"""TensorBoard logging of the inference on each recording."""

import time
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from numpy.typing import NDArray
from torch.utils.tensorboard import SummaryWriter

from speechmc.audio.stream import Samples
from speechmc.dsp.stft import RATE
from speechmc.inference.mcmc import ChainRun
from speechmc.reporting import figures
from speechmc.reporting.chain_figures import ChainTrace, plot_chains
from speechmc.reporting.style import CARD_PIXELS, quote_if_equal
from speechmc.results import Excerpt, Result, Separation

_OVERSAMPLING = 2  # TensorBoard downscales by dropping pixels, which corrupts text at any higher factor
_PEAK_AMPLITUDE = 0.9
_INPUT_LABEL = "(input)"
_MIN_RUN_SECONDS = 5  # a shorter run gets only its final figures
_MAX_DRAWING_FRACTION = 0.1  # of the run's time, for the figures of unfinished chains


class TraceWriter:
    """Writes events to `directory`. Tags are `<recording>/<quantity>`, so TensorBoard groups cards by recording."""

    def __init__(self, directory: Path) -> None:
        self.writer = SummaryWriter(str(directory))
        self._next_drawing_time = time.monotonic() + _MIN_RUN_SECONDS

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.writer.close()

    def log_result(self, name: str, result: Result | Separation) -> None:
        """Log the traces, diagnostics and audio that `result` has, under the recording's `name`."""
        group = _escape_tag(name)
        if isinstance(result, Result):
            self._log_sampler_output(group, result)
        elif result.history and result.excerpt:
            self._log_filter_history(group, result.history, list(result.excerpt.tracks))
        if result.conversation and result.speakers:
            self.log_figure(f"{group}/turns", figures.plot_diarization_chains(result.conversation, result.speakers))
        if result.excerpt:
            self._log_excerpt(group, result.excerpt)
        self.writer.flush()

    def log_unfinished_run(self, name: str, run: ChainRun, speaker_names: Sequence[str]) -> None:
        """Extend the R-hat and ESS curves of the recording `name`, and redraw its chains if the time budget allows."""
        group = _escape_tag(name)
        trace = ChainTrace.from_unfinished_run(run, speaker_names)
        self._log_diagnostics(group, trace)
        start_time = time.monotonic()
        if start_time >= self._next_drawing_time:
            self._log_chains(group, trace)
            # The budget accumulates between checks, at each of which all recordings of a batch arrive together.
            self._next_drawing_time += (time.monotonic() - start_time) / _MAX_DRAWING_FRACTION
        self.writer.flush()

    def log_figure(self, tag: str, figure: Figure, step: int = 0) -> None:
        """Log `figure` as an image that fits a TensorBoard card. This changes the figure's DPI."""
        figure.set_dpi(_OVERSAMPLING * min(CARD_PIXELS / figure.get_size_inches()))
        canvas = FigureCanvasAgg(figure)
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # missing glyphs
            canvas.draw()
        rgb_pixels = np.asarray(canvas.buffer_rgba())[..., :3]
        self.writer.add_image(tag, rgb_pixels, step, dataformats="HWC")

    def log_audio(self, group: str, waveforms: Mapping[str, Samples], step: int = 0) -> None:
        """Log the named 16 kHz `waveforms` under `group`, with one common gain that keeps TensorBoard from clipping."""
        peak = max(float(np.abs(waveform).max(initial=1e-30)) for waveform in waveforms.values())
        for name, waveform in waveforms.items():
            self.writer.add_audio(f"{group}/{_escape_tag(name)}", _PEAK_AMPLITUDE * waveform / peak, step, RATE)

    def _log_sampler_output(self, group: str, result: Result) -> None:
        draws = result.draws or {}
        acceptance_rates = figures.compute_acceptance_rates(draws)
        if acceptance_rates:
            self.log_figure(f"{group}/acceptance", figures.plot_acceptance_rates(acceptance_rates))
        trace = ChainTrace.from_result(result)
        self._log_chains(group, trace)
        self._log_diagnostics(group, trace)
        if result.posterior:
            self.log_figure(f"{group}/speaker_posterior", figures.plot_speaker_posterior(result))
        if "noise_spectrum_db" in draws:
            self.log_figure(f"{group}/noise_spectrum", figures.plot_noise_spectrum(draws["noise_spectrum_db"]))

    def _log_chains(self, group: str, trace: ChainTrace) -> None:
        for quantity in trace.quantities:
            self.log_figure(f"{group}/chains/{quantity}", plot_chains(trace, [quantity]), trace.sweep_count)

    def _log_diagnostics(self, group: str, trace: ChainTrace) -> None:
        for quantity, (rhat, ess) in trace.diagnostics.items():
            self.writer.add_scalar(f"{group}/rhat/{quantity}", rhat, trace.sweep_count)
            self.writer.add_scalar(f"{group}/ess/{quantity}", ess, trace.sweep_count)

    def _log_filter_history(self, group: str, history: Mapping[str, NDArray[Any]], speaker_names: list[str]) -> None:
        for key in ("effective_particles", "log_evidence"):
            for frame_index, value in enumerate(history.get(key, ())):
                self.writer.add_scalar(f"{group}/{key}", value, frame_index)
        figure = figures.plot_particle_history(history, speaker_names)
        if figure:
            self.log_figure(f"{group}/particles", figure)

    def _log_excerpt(self, group: str, excerpt: Excerpt) -> None:
        if len(excerpt.noisy) <= 1:
            return
        tracks = {quote_if_equal(name, _INPUT_LABEL): track for name, track in excerpt.tracks.items()}
        waveforms = {_INPUT_LABEL: excerpt.noisy, **tracks}
        self.log_figure(f"{group}/spectrograms", figures.plot_spectrograms(waveforms, excerpt.start))
        self.log_audio(group, waveforms)
        if excerpt.posterior_std is not None:
            figure = figures.plot_credible_band(excerpt.tracks["enhanced"], excerpt.posterior_std, excerpt.start)
            self.log_figure(f"{group}/credible_band", figure)


def _escape_tag(name: str) -> str:
    """Replace the slashes in `name`, since TensorBoard groups tags by the text before the first slash."""
    return name.replace("/", " > ").encode(errors="replace").decode()
