"""The single-utterance figures of the two papers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from numpy.typing import NDArray

from speechmc.audio.stream import Samples
from speechmc.dsp import stft
from speechmc.reporting.figures import compute_spectrogram_db, draw_spectrogram
from speechmc.reporting.style import make_subplots

_MAX_PLOTTED_COEFFICIENTS = 4


def plot_coefficient_draws(draws: NDArray[Any], clean_lpc: NDArray[Any]) -> Figure:
    """Figure 1 of the Gibbs paper: `draws` (chain, draw, order) of one frame's AR coefficients, and `clean_lpc`."""
    figure, axes = make_subplots(min(_MAX_PLOTTED_COEFFICIENTS, len(clean_lpc)), height=1.1, sharex=True)
    for index, axis in enumerate(axes):
        chain_lines = axis.plot(draws[..., index].T, color="C0", linewidth=1)
        lpc_line = axis.axhline(clean_lpc[index], color="C3", linestyle="--")
        axis.set_ylabel(f"$a_{index + 1}$")
    axes[-1].set_xlabel("sweep")
    labels = ["Gibbs draws from the noisy frame", "LPC of the clean frame"]
    figure.legend([chain_lines[0], lpc_line], labels, loc="outside upper center", ncols=1, frameon=False)
    return figure


def plot_reconstruction(mixture: Samples, sources: Mapping[str, Samples], estimates: Mapping[str, Samples]) -> Figure:
    """Figure 2 of the particle paper: spectrograms on the left, and the spectra of one frame on the right.

    Args:
        mixture: (sample,) at 16 kHz.
        sources: The two clean waveforms, by speaker.
        estimates: The separated waveforms, in the order of `sources`.
    """
    spectrograms_db = {"mixture": compute_spectrogram_db(mixture)}
    for (name, source), estimate in zip(sources.items(), estimates.values()):
        spectrograms_db[f"source {name}"] = compute_spectrogram_db(source)
        spectrograms_db[f"reconstructed {name}"] = compute_spectrogram_db(estimate)
    peak_db = spectrograms_db["mixture"].max()
    source_peaks_db = [spectrograms_db[f"source {name}"].max(1) for name in sources]
    frame_index = int(np.minimum(*source_peaks_db).argmax())  # maximizes the level of the weaker source
    figure, axes = make_subplots(len(spectrograms_db), 2, height=1.4, width=9, sharex="col", width_ratios=(3, 2))
    for (title, spectrogram_db), image_axis, spectrum_axis in zip(spectrograms_db.items(), axes[::2], axes[1::2]):
        relative_db = spectrogram_db - peak_db
        draw_spectrogram(image_axis, title, relative_db)
        image_axis.axvline(frame_index * stft.HOP / stft.RATE, color="white", linewidth=0.7, linestyle=":")
        spectrum_axis.plot(stft.get_bin_frequencies() / 1000, relative_db[frame_index], linewidth=0.8)
        spectrum_axis.set(xlim=(0, 4), ylim=(-80, 5), ylabel="dB")
    axes[-2].set_xlabel("time (s)")
    axes[-1].set_xlabel("frequency at the dotted line (kHz)")
    return figure
