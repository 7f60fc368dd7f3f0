"""Captioned figures of one trial of a sweep."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from speechmc.audio.stream import Samples
from speechmc.reporting.figures import compute_spectrogram_db, draw_spectrogram
from speechmc.reporting.style import WIDE_CARD_INCHES, Margins, escape_label, make_fixed_subplots
from speechmc.results import Turn

_MAX_CAPTION_LENGTH = 54  # characters per line
_CAPTION_LINE_INCHES = 0.19
_SPECTROGRAM_MARGINS = Margins(left=0.5, right=0.15, top=0.33, bottom=0.48, between_rows=0.26)
_TURN_MARGINS = Margins(left=1.0, right=0.15, top=0.33, bottom=0.48, between_rows=0.3)


def plot_trial_spectrograms(caption: Sequence[str], waveforms: Mapping[str, Samples]) -> Figure:
    """Plot the named 16 kHz `waveforms`, in dB relative to the peak of the first, under the lines of `caption`."""
    spectrograms_db = [compute_spectrogram_db(waveform) for waveform in waveforms.values()]
    peak_db = spectrograms_db[0].max()
    margins = _add_caption_margin(_SPECTROGRAM_MARGINS, caption)
    row_height = 1.7 / len(waveforms) - 0.15
    figure, axes = make_fixed_subplots(len(waveforms), 1, row_height, WIDE_CARD_INCHES, margins)
    for axis, name, spectrogram_db in zip(axes, waveforms, spectrograms_db):
        draw_spectrogram(axis, name, spectrogram_db - peak_db)
    for axis in axes[:-1]:
        axis.set_xticks([])
    axes[-1].set_xlabel("time (s)")
    _draw_caption(figure, caption)
    return figure


def plot_trial_turns(caption: Sequence[str], diarizations: Mapping[str, Sequence[Turn]], duration: float) -> Figure:
    """Plot the named `diarizations` of `duration` seconds, with a row per speaker, under the lines of `caption`."""
    margins = _add_caption_margin(_TURN_MARGINS, caption)
    figure, axes = make_fixed_subplots(len(diarizations), 1, 0.75, WIDE_CARD_INCHES, margins)
    all_speakers = sorted({turn.speaker for turns in diarizations.values() for turn in turns})
    for axis, (name, turns) in zip(axes, diarizations.items()):
        speakers = sorted({turn.speaker for turn in turns})
        for row, speaker in enumerate(speakers):
            intervals = [(turn.start, turn.end - turn.start) for turn in turns if turn.speaker == speaker]
            axis.broken_barh(intervals, (row - 0.4, 0.8), color=f"C{all_speakers.index(speaker) % 10}")
        axis.set_yticks(range(len(speakers)), [escape_label(speaker, 11) for speaker in speakers], fontsize=9)
        axis.set(xlim=(0, duration), ylim=(max(1, len(speakers)) - 0.5, -0.5))
        axis.set_title(escape_label(name), loc="left", fontsize=10, y=1, pad=4)
        axis.tick_params(labelbottom=axis is axes[-1])
    axes[-1].set_xlabel("time (s)")
    _draw_caption(figure, caption)
    return figure


def _add_caption_margin(margins: Margins, caption: Sequence[str]) -> Margins:
    return margins._replace(top=margins.top + len(caption) * _CAPTION_LINE_INCHES)


def _draw_caption(figure: Figure, caption: Sequence[str]) -> None:
    for index, line in enumerate(caption):
        y = 1 - (index + 1) * _CAPTION_LINE_INCHES / figure.get_figheight()
        figure.text(0.02, y, escape_label(line, _MAX_CAPTION_LENGTH), weight="bold" if index == 0 else "normal")
