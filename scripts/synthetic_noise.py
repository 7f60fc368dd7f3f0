"""Synthetic noise for training.

Each `generate_*` function takes a random generator and a `length` in samples, draws all its other parameters, and
returns a waveform (length,) at 16 kHz. The parameter ranges are wide, to cover real noise of each type.
"""

import numpy as np
from numpy.random import Generator
from scipy import ndimage, signal

from speechmc.audio.stream import Samples
from speechmc.dsp.stft import RATE
from speechmc.evaluation.channels import Floats, apply_frequency_response, sample_microphone_response, simulate_room

_FILTER_TRANSIENT_SAMPLES = 2000
_MAJOR_SCALE_SEMITONES = [0, 2, 4, 5, 7, 9, 11, 12]
_REVERBERATION_PROBABILITY = 0.3


def sample_log_uniform(random: Generator, low: float, high: float) -> float:
    """Draw a value between `low` and `high` whose logarithm is uniform."""
    return float(np.exp(random.uniform(np.log(low), np.log(high))))


def generate_modulation(random: Generator, length: int, knot_rate: float) -> Samples:
    """Interpolate linearly between standard normal values, `knot_rate` of them per second."""
    knots = random.standard_normal(int(length / RATE * knot_rate) + 3)
    positions = np.arange(length) * (knot_rate / RATE) + random.random()
    return np.interp(positions, np.arange(len(knots)), knots).astype(np.float32)


def _generate_log_normal_curve(
    random: Generator, length: int, depth_range: tuple[float, float], knot_rate_range: tuple[float, float]
) -> Samples:
    """Return a positive modulation curve. `depth_range` bounds the standard deviation of its logarithm."""
    depth = random.uniform(*depth_range)
    knot_rate = sample_log_uniform(random, *knot_rate_range)
    return np.exp(depth * generate_modulation(random, length, knot_rate))


def generate_white_noise(random: Generator, length: int) -> Samples:
    """Gaussian noise of unit variance."""
    return random.standard_normal(length, np.float32)


def generate_coloured_noise(random: Generator, length: int) -> Samples:
    """Noise with a power-law spectrum, times a random microphone response."""
    slope = random.uniform(-1.1, 0.2)
    response = sample_microphone_response(random, random.uniform(0, 3))
    corner_hz = sample_log_uniform(random, 30, 500)
    white_noise = generate_white_noise(random, length)
    return apply_frequency_response(white_noise, lambda hertz: response(hertz) * (hertz + corner_hz) ** slope)


def generate_modulated_noise(random: Generator, length: int) -> Samples:
    """Wind, waves and passing traffic: up to three coloured noises with independent amplitude modulation."""
    components = []
    for _ in range(random.integers(1, 4)):
        noise = generate_coloured_noise(random, length)
        gain = _generate_log_normal_curve(random, length, (0.3, 1.2), (0.4, 12))
        components.append(noise / noise.std() * gain)
    return np.sum(components, axis=0)


def generate_rumble(random: Generator, length: int) -> Samples:
    """Low-pass noise with slow amplitude modulation."""
    corner_hz = sample_log_uniform(random, 25, 200)
    order = random.uniform(1.5, 5)
    white_noise = generate_white_noise(random, length)
    lowpass_noise = apply_frequency_response(
        white_noise, lambda hertz: (1 + (hertz / corner_hz) ** (2 * order)) ** -0.5
    )
    return lowpass_noise * _generate_log_normal_curve(random, length, (0, 0.7), (0.5, 6))


def generate_resonant_noise(random: Generator, length: int) -> Samples:
    """Wheels, ducts and hulls: up to six narrow resonances with independent amplitude modulation."""
    waveform = np.zeros(length, np.float32)
    for _ in range(random.integers(1, 7)):
        centre_hz = sample_log_uniform(random, 50, 3000)
        quality_factor = sample_log_uniform(random, 3, 60)
        numerator, denominator = signal.iirpeak(centre_hz, quality_factor, RATE)
        excitation = generate_white_noise(random, length + _FILTER_TRANSIENT_SAMPLES)
        resonance = signal.lfilter(numerator, denominator, excitation)[_FILTER_TRANSIENT_SAMPLES:]
        gain = _generate_log_normal_curve(random, length, (0, 0.9), (0.5, 10))
        waveform += sample_log_uniform(random, 0.2, 1) * resonance / resonance.std() * gain
    return waveform


def synthesize_tone(random: Generator, pitch_hz: Floats, max_harmonics: int) -> Samples:
    """Sum up to `max_harmonics` harmonics of the contour `pitch_hz` (sample,), with random amplitudes and phases."""
    phase = (2 * np.pi * (np.cumsum(pitch_hz, dtype=float) / RATE % 1)).astype(np.float32)
    harmonics_below_nyquist = int(RATE / 2 / pitch_hz.max())
    harmonic_count = max(1, min(max_harmonics, harmonics_below_nyquist))
    harmonics = np.arange(1, harmonic_count + 1, dtype=np.float32)
    rolloff = harmonics ** -random.uniform(0.3, 2.2)
    amplitudes = rolloff * np.exp(random.normal(0, 0.7, harmonic_count))
    phase_offsets = random.uniform(0, 7, (harmonic_count, 1)).astype(np.float32)
    return amplitudes.astype(np.float32) @ np.sin(harmonics[:, None] * phase + phase_offsets)


def generate_hum(random: Generator, length: int) -> Samples:
    """Mains, motors and whines: a harmonic tone whose pitch drifts slowly."""
    motor_hz = sample_log_uniform(random, 20, 400)
    whine_hz = sample_log_uniform(random, 400, 7000)
    pitch_hz = random.choice([50, 60, 100, 120, motor_hz, whine_hz])
    drift = sample_log_uniform(random, 1e-4, 0.03) * generate_modulation(random, length, 1.0)
    return synthesize_tone(random, pitch_hz * np.exp(drift), int(random.integers(1, 40)))


def generate_siren(random: Generator, length: int) -> Samples:
    """Sirens, alarms and ringing: a tone with periodic frequency modulation, which may be gated."""
    cycles = np.arange(length) / RATE * sample_log_uniform(random, 0.2, 8) + random.random()
    sine = np.sin(2 * np.pi * cycles)
    sawtooth = 2 * (cycles % 1) - 1
    modulation = (sine, sawtooth, np.sign(sine))[random.integers(3)]
    pitch_hz = sample_log_uniform(random, 450, 2500) * np.exp(random.uniform(0, 0.4) * modulation)
    waveform = synthesize_tone(random, pitch_hz, int(random.integers(1, 9)))
    if random.random() < 0.6:
        return waveform
    gate = (cycles % 1 < 0.6).astype(np.float32)
    return waveform * ndimage.uniform_filter1d(gate, 80)


def _scatter_events(random: Generator, length: int, events_per_second: float, events: list[Samples]) -> Samples:
    """Add random choices from `events` at the times of a Poisson process, with log-normal gains."""
    event_count = 1 + random.poisson(events_per_second * length / RATE)
    starts = random.integers(length, size=event_count)
    gains = np.exp(random.normal(0, 0.8, event_count))
    waveform = np.zeros(length + RATE, np.float32)
    for start, gain in zip(starts, gains):
        event = events[random.integers(len(events))][:RATE]
        waveform[start : start + len(event)] += gain * event
    return waveform[:length]


def _synthesize_impact(random: Generator, decay_seconds: float, resonant: bool) -> Samples:
    """Return a decaying noise burst of at most 1 s. If `resonant`, a shorter burst excites up to seven modes."""
    length = min(RATE, int(6 * decay_seconds * RATE) + 32)
    time = np.arange(length, dtype=np.float32) / RATE
    generate_burst = generate_coloured_noise if random.random() < 0.6 else generate_white_noise
    burst = generate_burst(random, length)
    burst_decay_seconds = decay_seconds / 10 if resonant else decay_seconds
    burst = burst / burst.std() * np.exp(-time / burst_decay_seconds)
    mode_count = random.integers(1, 8)
    if not resonant:
        return burst
    modes = []
    for _ in range(mode_count):
        sinusoid = np.sin(2 * np.pi * sample_log_uniform(random, 200, 7500) * time)
        amplitude = random.random()
        envelope = np.exp(-time / (decay_seconds * random.uniform(0.3, 1)))
        modes.append(amplitude * sinusoid * envelope)
    return burst + sum(modes)


def generate_clicks(random: Generator, length: int) -> Samples:
    """Keys, crackle, gravel and steps: short impacts at random times."""
    decay_seconds = sample_log_uniform(random, 0.0005, 0.04)
    events = [
        _synthesize_impact(random, decay_seconds * sample_log_uniform(random, 0.5, 2), resonant=False) for _ in range(4)
    ]
    return _scatter_events(random, length, sample_log_uniform(random, 2, 120), events)


def generate_clatter(random: Generator, length: int) -> Samples:
    """Dishes, tools and bells: resonant impacts at random times."""
    events = [_synthesize_impact(random, sample_log_uniform(random, 0.01, 0.25), resonant=True) for _ in range(4)]
    return _scatter_events(random, length, sample_log_uniform(random, 1, 10), events)


def generate_machine_noise(random: Generator, length: int) -> Samples:
    """Engines, rails and footsteps: a periodic pattern of impacts, with jitter."""
    period = RATE / sample_log_uniform(random, 0.8, 25)
    corner_hz = sample_log_uniform(random, 100, 4000)
    waveform = np.zeros(length + RATE, np.float32)
    for offset in random.random(random.integers(1, 5)):
        amplitude = sample_log_uniform(random, 0.4, 1)
        decay_seconds = sample_log_uniform(random, 0.005, 0.12)
        impact = amplitude * _synthesize_impact(random, decay_seconds, resonant=random.random() < 0.25)
        for nominal_start in np.arange(offset * period, length, period):
            start = int(np.clip(nominal_start + random.normal(0, 0.02 * period), 0, length))
            waveform[start : start + len(impact)] += np.exp(random.normal(0, 0.25)) * impact
    noise_floor = sample_log_uniform(random, 0.05, 1) * waveform.std() * generate_white_noise(random, length)
    waveform = waveform[:length] + noise_floor + 1e-6
    return apply_frequency_response(waveform, lambda hertz: (1 + (hertz / corner_hz) ** 4) ** -0.5)


def generate_chirps(random: Generator, length: int) -> Samples:
    """Birds and squeaks: short frequency-modulated tones at random times."""
    centre_hz = sample_log_uniform(random, 900, 6000)
    events = []
    for _ in range(4):
        event_length = int(RATE * sample_log_uniform(random, 0.03, 0.5))
        pitch_hz = centre_hz * _generate_log_normal_curve(random, event_length, (0.03, 0.25), (5, 60))
        tone = synthesize_tone(random, pitch_hz.clip(max=7800), 3)
        events.append(tone * signal.windows.tukey(event_length, random.uniform(0.2, 1)))
    return _scatter_events(random, length, sample_log_uniform(random, 1.5, 20), events)


def _add_instrument(random: Generator, waveform: Samples, end: int, beat_samples: int, tonic_hz: float) -> None:
    """Add notes of one timbre to `waveform` in place. They start on beats before sample `end`, and last up to 2 s."""
    octave = random.integers(4)
    timbre_seed = random.integers(2**32)
    note_length = min(2 * RATE, beat_samples * int(random.integers(1, 5)))
    amplitude = sample_log_uniform(random, 0.4, 1)
    attack_seconds = sample_log_uniform(random, 0.003, 0.08)
    decay_seconds = sample_log_uniform(random, 0.1, 4)
    vibrato_depth = sample_log_uniform(random, 1e-4, 0.008)
    time = np.arange(note_length, dtype=np.float32) / RATE
    ramps = np.minimum(time / attack_seconds, time[::-1] / 0.03)
    envelope = np.minimum(1, ramps) * np.exp(-time / decay_seconds)
    vibrato = 1 + vibrato_depth * np.sin(35 * time)
    for start in range(0, end, beat_samples * random.integers(1, 3)):
        pitch_hz = tonic_hz * 2 ** (octave + random.choice(_MAJOR_SCALE_SEMITONES) / 12)
        note = synthesize_tone(np.random.default_rng(timbre_seed), pitch_hz * vibrato, 14)
        waveform[start : start + note_length] += amplitude * envelope * note


def generate_music(random: Generator, length: int) -> Samples:
    """Up to four instruments that play notes of one major scale on a beat, with or without drums."""
    beat_samples = int(RATE * sample_log_uniform(random, 0.15, 0.8))
    tonic_hz = sample_log_uniform(random, 55, 110)
    end = RATE + length  # the first second is discarded
    waveform = np.zeros(end + 2 * RATE, np.float32)
    for _ in range(random.integers(1, 5)):
        _add_instrument(random, waveform, end, beat_samples, tonic_hz)
    if random.random() < 0.4:
        drums = [_synthesize_impact(random, sample_log_uniform(random, 0.01, 0.1), resonant=False) for _ in range(3)]
        amplitude = 2 * waveform.std()
        for beat_index, start in enumerate(range(0, end, beat_samples)):
            drum = drums[beat_index % len(drums)]
            waveform[start : start + len(drum)] += amplitude * drum
    return waveform[RATE:end]


_RARE_GENERATORS = (generate_rumble, generate_hum, generate_siren, generate_clatter)
_COMMON_GENERATORS = (
    generate_coloured_noise,
    generate_modulated_noise,
    generate_resonant_noise,
    generate_machine_noise,
    generate_clicks,
    generate_chirps,
    generate_music,
)
_GENERATORS = _RARE_GENERATORS + 2 * _COMMON_GENERATORS


def generate_noise(random: Generator, length: int) -> Samples:
    """Noise of a random type, with or without reverberation."""
    waveform = _GENERATORS[random.integers(len(_GENERATORS))](random, length)
    if random.random() < _REVERBERATION_PROBABILITY:
        return simulate_room(waveform, random)
    return waveform.astype(np.float32)
