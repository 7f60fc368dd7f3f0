"""The system of section 3 as a function of tensors: from mixtures and two codebooks to two waveforms each."""

from collections.abc import Sequence

import torch
from torch import Tensor

from speechmc.config.filters import PaperFilter
from speechmc.dsp import pitch, stft
from speechmc.errors import AudioError, SettingsError
from speechmc.inference.bootstrap import compute_effective_particles, trace_best_path
from speechmc.inference.randomness import Randomness
from speechmc.particles.bootstrap.codebook import Codebook
from speechmc.particles.bootstrap.model import Observation, build_model
from speechmc.particles.bootstrap.recursion import filter_frames
from speechmc.particles.protocol import LazyHistory, Separated
from speechmc.particles.spectra import analyse_mixture, hold_last_frame, synthesize_sources


def separate_mixtures(
    audio: Tensor, codebooks: Sequence[Codebook], randomness: Randomness, settings: PaperFilter | None = None
) -> Separated:
    """Separate two speakers with the paper's bootstrap filter, and mask the mixture with its best path.

    Args:
        audio: (batch, sample): mono mixtures at 16 kHz. Trailing zeros are padding.
        codebooks: The two speakers' models, of equal size, from `fit_codebook`. If the fields of one have a leading
            batch axis, each mixture has a different speaker.
        randomness: The source of every random number, on the device of `audio`.
        settings: Default: `PaperFilter()`. The `codebooks` take precedence over `codewords` and `coefficients`.

    Returns:
        The sources (batch, 2, sample), the log evidence (batch,), and a history with the leading axes (batch, frame):
        `weights` and `ancestors` (particle,); `log_evidence` and `effective_particles`; and the best path's `codeword`
        and `pitch_hz` (2,).
    """
    if audio.ndim != 2 or not audio.numel():
        raise AudioError(f"audio must be non-empty with the shape (batch, sample), got {tuple(audio.shape)}")
    settings = settings or PaperFilter()
    model = build_model(_stack_codebooks(codebooks, len(audio)), settings)

    mixture = analyse_mixture(audio.float())
    power = mixture.magnitude.square()
    power = power / power.mean(-1, keepdim=True)
    bin_power = stft.power(mixture.spectrum)
    open_loop_pitch = estimate_open_loop_pitch(bin_power, mixture.nonsilent_mask, model.initial_pitch, settings)
    salience = pitch.compute_salience(bin_power.sqrt())
    filter_states = filter_frames(model, Observation(power, open_loop_pitch, salience), randomness.fork())

    path_codeword, path_pitch = trace_best_path(filter_states, mixture.last_frame).long().chunk(2, -1)
    source_power = model.reconstruct_sources(power, path_codeword, path_pitch) + 1e-12
    sources = synthesize_sources(mixture, source_power / source_power.sum(1, keepdim=True))
    log_evidence = hold_last_frame(torch.stack([state.log_evidence for state in filter_states], 1), mixture.last_frame)

    def stack_weights() -> Tensor:
        return torch.stack([state.weight for state in filter_states], 1)

    history = LazyHistory(
        weights=stack_weights,
        ancestors=lambda: torch.stack([state.ancestor_indices for state in filter_states], 1),
        log_evidence=lambda: log_evidence,
        effective_particles=lambda: compute_effective_particles(stack_weights()),
        codeword=lambda: path_codeword,
        pitch_hz=lambda: model.pitch_hz[path_pitch],
    )
    return Separated(sources, log_evidence[:, -1], history)


def estimate_open_loop_pitch(
    bin_power: Tensor, nonsilent_mask: Tensor, median_pitch: Tensor, settings: PaperFilter
) -> Tensor:
    """Return each chain's open-loop pitch index (batch, frame, 2).

    Args:
        bin_power: (batch, frame, bin): the mixture's power spectrogram.
        nonsilent_mask: (batch, frame).
        median_pitch: (batch, 2): of two fixed pitches, the higher goes to the speaker with the higher median.
        settings: `pitch_centres` selects one pitch per frame, or two fixed ones as in section 4.
    """
    periodicity = pitch.compute_periodicity(bin_power)
    if settings.pitch_centres == "frame":
        return pitch.find_strongest_peaks(periodicity, 1).expand(-1, -1, 2)
    total_periodicity = (nonsilent_mask[:, None] @ periodicity)[:, 0]
    sorted_peaks = pitch.find_strongest_peaks(total_periodicity, 2).sort(1).values
    fixed_pitch = sorted_peaks.gather(1, median_pitch.argsort(1))
    return fixed_pitch[:, None].expand(-1, nonsilent_mask.shape[1], -1)


def _stack_codebooks(codebooks: Sequence[Codebook], batch_size: int) -> Codebook:
    """Validate the shapes of two `codebooks`, and stack their fields to the leading axes (batch, chain)."""
    if len(codebooks) != 2:
        raise SettingsError(f"len(codebooks) must be 2, got {len(codebooks)}")
    codeword_count, coefficient_count = codebooks[0].cepstra.shape[-2:]
    shapes = ((codeword_count, coefficient_count), (codeword_count + 1, codeword_count), (1,))
    stacked_fields = []
    for name, shape, fields in zip(Codebook._fields, shapes, zip(*codebooks)):
        batched_shape = (batch_size, *shape)
        for index, field in enumerate(fields):
            if field.shape not in (shape, batched_shape):
                raise SettingsError(
                    f"codebooks[{index}].{name} must have the shape {shape} or {batched_shape}, "
                    f"got {tuple(field.shape)}"
                )
        stacked_fields.append(torch.stack([field.expand(batched_shape) for field in fields], 1))
    cepstra, transition, median_pitch = stacked_fields
    return Codebook(cepstra=cepstra.float(), transition=transition.float(), median_pitch=median_pitch)
