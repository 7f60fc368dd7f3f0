"""Figures of the inference on one recording."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from speechmc.audio.stream import Samples
from speechmc.dsp import stft
from speechmc.dsp.bands import get_speech_filterbank
from speechmc.dsp.steps import STEP_SECONDS
from speechmc.reporting.chain_figures import ACCEPTANCE_PREFIX
from speechmc.reporting.style import (
    CARD_INCHES,
    WIDE_CARD_INCHES,
    Margins,
    escape_label,
    label_speakers,
    make_fixed_subplots,
    make_subplots,
)
from speechmc.results import DiarizationTrace, Result

_MAX_PLOTTED_SPEAKERS = 5
_MAX_BAR_LABEL_LENGTH = 14
_CREDIBLE_BAND_SAMPLES = 240  # 15 ms
_Z_SCORE_90 = 1.645  # the half-width of a 90% interval, in standard deviations
_DYNAMIC_RANGE_DB = 70
_FREQUENCY_TICKS_HZ = (100, 300, 1000, 3000, 8000)
_BAR_MARGINS = Margins(left=1.3, right=0.1, top=0.1, bottom=0.5)
_CURVE_MARGINS = Margins(left=0.75, right=0.12, top=0.35, bottom=0.5)
_PARTICLE_MARGINS = Margins(left=0.8, right=0.12, top=0.35, bottom=0.48, between_rows=0.24)
_SPECTROGRAM_MARGINS = Margins(left=0.5, right=0.8, top=0.28, bottom=0.48, between_rows=0.3)


def compute_acceptance_rates(draws: Mapping[str, NDArray[Any]]) -> dict[str, float]:
    """Return the acceptance rate of each move of the sampler, averaged over chains and sweeps."""
    return {
        name.removeprefix(ACCEPTANCE_PREFIX): float(rates.mean())
        for name, rates in draws.items()
        if name.startswith(ACCEPTANCE_PREFIX)
    }


def plot_acceptance_rates(rates: Mapping[str, float]) -> Figure:
    """Plot the result of `compute_acceptance_rates`."""
    labels = [escape_label(name, _MAX_BAR_LABEL_LENGTH) for name in rates]
    return _plot_probability_bars(labels, list(rates.values()), "acceptance rate")


def _plot_probability_bars(labels: Sequence[str], probabilities: Sequence[float], axis_label: str) -> Figure:
    """Plot a horizontal bar for each of `probabilities`, with its escaped label."""
    figure, (axis,) = make_fixed_subplots(1, 1, 0.3 + 0.28 * len(labels), CARD_INCHES, _BAR_MARGINS)
    positions = range(len(labels))
    bars = axis.barh(positions, probabilities)
    axis.bar_label(bars, fmt="%.2f", padding=3)
    axis.set_yticks(positions, labels)
    axis.set(xlim=(0, 1.2), xlabel=axis_label)
    axis.set_xticks([0, 0.5, 1])
    axis.invert_yaxis()
    return figure


def plot_credible_band(enhanced: Samples, posterior_std: Samples, start_seconds: float) -> Figure:
    """Plot the 15 ms around the peak of `enhanced`, with its 90% credible band.

    Args:
        enhanced: (sample,) at 16 kHz.
        posterior_std: (sample,): the posterior standard deviation of `enhanced`.
        start_seconds: The time of the first sample in the recording.
    """
    start_index = max(0, int(np.abs(enhanced).argmax()) - _CREDIBLE_BAND_SAMPLES // 2)
    window = slice(start_index, start_index + _CREDIBLE_BAND_SAMPLES)
    mean = enhanced[window]
    half_width = _Z_SCORE_90 * posterior_std[window]
    milliseconds = np.arange(len(mean)) * 1000 / stft.RATE
    figure, (axis,) = make_fixed_subplots(1, 1, 1.8, CARD_INCHES, _CURVE_MARGINS)
    axis.fill_between(milliseconds, mean - half_width, mean + half_width, alpha=0.35, linewidth=0, label="90% credible")
    axis.plot(milliseconds, mean, linewidth=1, label="enhanced")
    axis.set(xlabel=f"ms from {start_seconds + start_index / stft.RATE:.2f} s", ylabel="amplitude")
    figure.legend(loc="upper center", ncols=2, frameon=False)
    return figure


def plot_diarization_chains(trace: DiarizationTrace, speaker_names: tuple[str, ...]) -> Figure:
    """Plot each chain's speaker path as a row of colours, and its speaker count in each sweep."""
    figure, (path_axis, count_axis) = make_subplots(2, height=1.15)
    speaker_colours = [to_rgb(f"C{index % 10}") for index in range(len(speaker_names))]
    # Negative path values index from the end: -2 is a dropped cluster, and -1 is non-speech.
    palette = np.array([*speaker_colours, to_rgb("0.75"), to_rgb("white")])
    chain_count, step_count = trace.paths.shape
    extent = (0, step_count * STEP_SECONDS, chain_count + 0.5, 0.5)
    path_axis.imshow(palette[trace.paths], aspect="auto", extent=extent, interpolation="nearest")
    path_axis.set(xlabel="time (s)", ylabel="chain")
    handles = [Patch(color=colour) for colour in speaker_colours]
    labels = [escape_label(name, 10) for name in speaker_names]
    figure.legend(handles, labels, loc="outside upper center", ncols=3, frameon=False, handlelength=1)
    count_axis.plot(trace.speaker_count.T, color="C0", alpha=0.4, drawstyle="steps-mid")
    count_axis.set(xlabel="sweep, including burn-in", ylabel="speakers", ylim=(0, None))
    for axis in (path_axis.yaxis, count_axis.xaxis, count_axis.yaxis):
        axis.set_major_locator(MaxNLocator(5, integer=True))
    return figure


def plot_speaker_posterior(result: Result) -> Figure:
    """Plot the posterior probabilities of the most probable enrolled speakers, and of an unknown speaker."""
    ranked_speakers = sorted(result.posterior.items(), key=lambda item: -item[1])
    bars = [*ranked_speakers[:_MAX_PLOTTED_SPEAKERS], (None, max(0.0, 1 - sum(result.posterior.values())))]
    names, probabilities = zip(*bars)
    return _plot_probability_bars(label_speakers(names, _MAX_BAR_LABEL_LENGTH), probabilities, "posterior probability")


def plot_noise_spectrum(draws_db: NDArray[Any]) -> Figure:
    """Plot the median and the 90% credible band of the noise spectrum's `draws_db` (chain, draw, band)."""
    frequencies = get_speech_filterbank(torch.device("cpu")).centre_frequencies.numpy()
    low, median, high = np.quantile(draws_db, [0.05, 0.5, 0.95], axis=(0, 1))
    figure, (axis,) = make_fixed_subplots(1, 1, 1.8, CARD_INCHES, _CURVE_MARGINS)
    axis.fill_between(frequencies, low, high, alpha=0.3, linewidth=0, label="90% credible")
    axis.plot(frequencies, median, label="median")
    axis.set(xscale="log", xlabel="frequency (Hz)", ylabel="noise (dB)")
    axis.minorticks_off()
    axis.set_xticks(_FREQUENCY_TICKS_HZ, map(str, _FREQUENCY_TICKS_HZ))
    figure.legend(loc="upper center", ncols=2, frameon=False)
    return figure


def plot_particle_history(history: Mapping[str, NDArray[Any]], speaker_names: list[str]) -> Figure | None:
    """Plot those of the pitches, the weights' ESS and the log evidence that a filter's `history` has, if any.

    Args:
        history: "pitch_hz" (frame, speaker), "effective_particles" (frame,), "weights" (frame, particle) and the
            cumulative "log_evidence" (frame,).
        speaker_names: In the order of the pitches.
    """
    keys = [key for key in ("pitch_hz", "effective_particles", "log_evidence") if key in history]
    if not keys:
        return None
    figure, axes = make_fixed_subplots(len(keys), 1, 1.8 / len(keys), WIDE_CARD_INCHES, _PARTICLE_MARGINS)
    for key, axis in zip(keys, axes):
        values = history[key]
        seconds = np.arange(len(values)) * stft.HOP / stft.RATE
        if key == "pitch_hz":
            handles = axis.plot(seconds, values, ".", markersize=3)
            axis.set(ylabel="pitch\n(Hz)", ylim=(50, 450))
            labels = label_speakers(speaker_names, _MAX_BAR_LABEL_LENGTH)
            figure.legend(handles, labels, loc="upper center", ncols=2, frameon=False, markerscale=3)
        elif key == "effective_particles":
            particle_count = history["weights"].shape[1] if "weights" in history else max(2, round(values.max()))
            axis.plot(seconds, values, color="0.3", linewidth=1)
            axis.set(yscale="log", ylabel="ESS", ylim=(0.8, 1.25 * particle_count))
            axis.minorticks_off()
            axis.set_yticks([1, particle_count], ["1", str(particle_count)])
        else:
            axis.plot(seconds, np.diff(values, prepend=0), color="C2", linewidth=1)
            axis.yaxis.set_major_locator(MaxNLocator(2))
            axis.set_title(f"log evidence per frame; total {values[-1]:,.0f}", fontsize=9, loc="left", y=1, pad=2)
        axis.set_xlim(0, len(values) * stft.HOP / stft.RATE)
        axis.tick_params(labelbottom=axis is axes[-1])
    axes[-1].set_xlabel("time (s)")
    return figure


def plot_spectrograms(waveforms: Mapping[str, Samples], start_seconds: float = 0.0) -> Figure:
    """Plot the named 16 kHz `waveforms`, in dB relative to the peak of the first."""
    spectrograms_db = [compute_spectrogram_db(waveform) for waveform in waveforms.values()]
    peak_db = spectrograms_db[0].max()
    figure, axes = make_fixed_subplots(len(waveforms), 1, 0.65, WIDE_CARD_INCHES, _SPECTROGRAM_MARGINS)
    for axis, name, spectrogram_db in zip(axes, waveforms, spectrograms_db):
        image = draw_spectrogram(axis, name, spectrogram_db - peak_db, start_seconds)
        axis.tick_params(labelbottom=axis is axes[-1])
    axes[-1].set_xlabel("time (s)")
    bottom = axes[-1].get_position().y0
    figure.colorbar(image, figure.add_axes((0.85, bottom, 0.02, axes[0].get_position().y1 - bottom)), label="dB")
    return figure


def compute_spectrogram_db(waveform: Samples) -> NDArray[Any]:
    """Return the STFT power (frame, bin) of `waveform` (sample,), in dB."""
    power = stft.power(stft.stft(torch.from_numpy(waveform).double()))
    return (10 * (power + 1e-30).log10()).numpy()


def draw_spectrogram(axis: Axes, title: str, spectrogram_db: NDArray[Any], start_seconds: float = 0.0) -> AxesImage:
    """Draw `spectrogram_db` (frame, bin) on `axis`, with a colour scale that ends at 0 dB."""
    axis.set_title(escape_label(title), loc="left", fontsize=10, y=1, pad=4)  # an explicit y skips a costly search
    axis.set_ylabel("kHz")
    end_seconds = start_seconds + len(spectrogram_db) * stft.HOP / stft.RATE
    nyquist_khz = stft.RATE / 2000
    extent = (start_seconds, end_seconds, 0, nyquist_khz)
    return axis.imshow(
        spectrogram_db.T, origin="lower", aspect="auto", extent=extent, vmin=-_DYNAMIC_RANGE_DB, vmax=0, cmap="magma"
    )
