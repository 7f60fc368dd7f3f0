"""Simulated acoustic and transmission channels: rooms, microphones, telephone lines and codecs.

Audio is mono at 16 kHz, of shape (sample,). Every channel preserves its length and its time alignment.
"""

import io
from collections.abc import Callable

import av
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy import fft, signal

from speechmc.audio.stream import Samples
from speechmc.dsp.stft import RATE

Floats = NDArray[np.floating]
Range = tuple[float, float]
FrequencyResponse = Callable[[Floats], Floats]  # maps frequencies in Hz to amplitude gains

_MIN_FREQUENCY_HZ = 20  # lower frequencies get the gain of this one, so no response is evaluated at 0 Hz

_RT60_RANGE = (0.2, 0.6)  # seconds; the reverberation times of offices and meeting rooms
_TAIL_GAIN_RANGE = (0.3, 1.0)  # amplitude relative to the direct path, for a speaker within about two metres
_TAIL_ONSET_SECONDS = 0.005
_IMPULSE_RESPONSE_SAMPLES = RATE // 2

_TILT_STD_DB = 1.5  # of a microphone's slope per octave
_RIPPLE_STD_DB = 2.0  # of its deviation from that slope at each knot
_KNOT_COUNT = 14  # about one per half octave
_LOWEST_KNOT_HZ = 50
_REFERENCE_HZ = 1000  # where the tilt has no effect

_TELEPHONE_BAND_HZ = (300, 3400)
_HIGHPASS_ORDER = 6
_LOWPASS_ORDER = 16

_ENCODER_PEAK = 0.5  # of the encoder's input; full scale is 1
_MAX_CODEC_DELAY = 2304  # samples: two MP3 frames
_MP3_BITS_PER_SECOND = 24_000


def apply_frequency_response(audio: Floats, response: FrequencyResponse) -> Samples:
    """Apply the zero-phase filter whose amplitude gain is `response` to `audio`."""
    fft_size = fft.next_fast_len(len(audio), real=True)
    frequencies = fft.rfftfreq(fft_size, 1 / RATE).astype(np.float32).clip(_MIN_FREQUENCY_HZ)
    gain = response(frequencies)
    filtered = fft.irfft(fft.rfft(audio, fft_size) * gain, fft_size)
    return filtered[: len(audio)].astype(np.float32)


def apply_impulse_response(audio: Floats, impulse_response: Floats) -> Samples:
    """Convolve `audio` with `impulse_response`, aligned on its peak, which is assumed to be the direct path."""
    fft_size = fft.next_fast_len(len(audio) + len(impulse_response), real=True)
    delay = np.abs(impulse_response).argmax()
    convolved = fft.irfft(fft.rfft(audio, fft_size) * fft.rfft(impulse_response, fft_size), fft_size)
    return convolved[delay : delay + len(audio)].astype(np.float32)


def simulate_room(
    audio: Floats, random: Generator, rt60_range: Range = _RT60_RANGE, tail_gain_range: Range = _TAIL_GAIN_RANGE
) -> Samples:
    """Reverberate `audio` with Polack's model: a direct path, then exponentially decaying Gaussian noise.

    Args:
        audio: (sample,).
        random: Draws the impulse response.
        rt60_range: Bounds of the uniformly drawn time, in seconds, in which the tail decays by 60 dB.
        tail_gain_range: Bounds of the uniformly drawn norm of the tail; the direct path has the amplitude 1.
    """
    time = np.arange(_IMPULSE_RESPONSE_SAMPLES) / RATE
    noise = random.standard_normal(len(time))
    rt60 = random.uniform(*rt60_range)
    tail_gain = random.uniform(*tail_gain_range)
    envelope = 10 ** (-3 * time / rt60)
    tail = np.where(time > _TAIL_ONSET_SECONDS, noise * envelope, 0)
    impulse_response = tail_gain * tail / np.linalg.norm(tail)
    impulse_response[0] = 1
    return apply_impulse_response(audio, impulse_response.astype(np.float32))


def sample_microphone_response(random: Generator, strength: float = 1.0) -> FrequencyResponse:
    """Draw a spectral tilt plus a ripple, piecewise linear in dB per octave. `strength` multiplies the gain in dB."""
    knot_octaves = np.log2(np.geomspace(_LOWEST_KNOT_HZ, RATE / 2, _KNOT_COUNT) / _REFERENCE_HZ)
    tilt_db = random.normal(0, _TILT_STD_DB)
    ripple_db = random.normal(0, _RIPPLE_STD_DB, _KNOT_COUNT)
    knot_gains_db = strength * (tilt_db * knot_octaves + ripple_db)

    def compute_gain(frequencies: Floats) -> Floats:
        gain_db = np.interp(np.log2(frequencies / _REFERENCE_HZ), knot_octaves, knot_gains_db)
        return (10 ** (gain_db / 20)).astype(np.float32)

    return compute_gain


def simulate_microphone(audio: Floats, random: Generator) -> Samples:
    """Filter `audio` with a microphone response drawn from `random`."""
    return apply_frequency_response(audio, sample_microphone_response(random))


def make_bandpass_response(low: float, high: float) -> FrequencyResponse:
    """Return the magnitude of a Butterworth band-pass filter with the cutoffs `low` and `high`, in Hz."""

    def compute_gain(frequencies: Floats) -> Floats:
        highpass_attenuation = 1 + (low / frequencies) ** (2 * _HIGHPASS_ORDER)
        lowpass_attenuation = 1 + (frequencies / high) ** (2 * _LOWPASS_ORDER)
        return (highpass_attenuation * lowpass_attenuation) ** -0.5

    return compute_gain


def simulate_telephone(audio: Floats, random: Generator) -> Samples:
    """Limit `audio` to the telephone band. `random` is unused: all channels share one signature."""
    return apply_frequency_response(audio, make_bandpass_response(*_TELEPHONE_BAND_HZ))


def apply_codec(audio: Floats, container_format: str, codec: str, bits_per_second: int) -> Samples:
    """Encode and decode `audio` in memory.

    A low-bitrate MP3 has no space to store the codec's delay, so the delay is measured by cross-correlation.

    Args:
        audio: (sample,).
        container_format: FFmpeg's name of the container, such as "mp3".
        codec: FFmpeg's name of the encoder, such as "libmp3lame".
        bits_per_second: The encoder's bitrate.
    """
    scale = _ENCODER_PEAK / max(float(np.abs(audio).max()), 1e-30)
    encoded = _encode_audio(scale * audio, container_format, codec, bits_per_second)
    decoded = np.pad(_decode_audio(encoded, container_format), (0, _MAX_CODEC_DELAY))
    delay = signal.correlate(decoded[: len(audio) + _MAX_CODEC_DELAY], audio, "valid").argmax()
    aligned = decoded[delay : delay + len(audio)]
    return np.pad(aligned, (0, len(audio) - len(aligned))).astype(np.float32) / np.float32(scale)


def simulate_mp3(audio: Floats, random: Generator) -> Samples:
    """Pass `audio` through low-bitrate MP3. `random` is unused: all channels share one signature."""
    return apply_codec(audio, "mp3", "libmp3lame", _MP3_BITS_PER_SECOND)


CHANNELS: dict[str, Callable[[Floats, Generator], Samples]] = {
    "room": simulate_room,
    "telephone": simulate_telephone,
    "mp3": simulate_mp3,
    "microphone": simulate_microphone,
}


def _encode_audio(audio: Floats, container_format: str, codec: str, bits_per_second: int) -> bytes:
    buffer = io.BytesIO()
    with av.open(buffer, "w", container_format) as container:
        stream = container.add_stream(codec, RATE, layout="mono", bit_rate=bits_per_second)
        assert isinstance(stream, av.AudioStream)
        frame = av.AudioFrame.from_ndarray(audio[None].astype(np.float32), "fltp", "mono")
        frame.sample_rate = RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])  # None flushes the encoder
    return buffer.getvalue()


def _decode_audio(encoded: bytes, container_format: str) -> Samples:
    with av.open(io.BytesIO(encoded), "r", container_format) as container:
        resampler = av.AudioResampler("fltp", "mono", RATE)
        frames = [*container.decode(audio=0), None]  # None flushes the resampler
        chunks = [resampled.to_ndarray()[0] for frame in frames for resampled in resampler.resample(frame)]
    return np.concatenate(chunks)
