"""The resampler, the mel filters, the DCT and the Kaldi features, with torchaudio as the reference."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from speechmc.dsp import mel
from speechmc.dsp.cepstrum import make_dct_matrix
from speechmc.dsp.resample import resample
from speechmc.speakers.onnx_encoder import compute_kaldi_fbank
from tests.helpers import RATE, load_speech
from tests.optional import import_torchaudio

torchaudio = import_torchaudio()
kaldi = torchaudio.compliance.kaldi

NOISE = torch.randn(2, 9001, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("other_rate", [8000, 11_025, 22_050, 44_100, 48_000])
@pytest.mark.parametrize("direction", ["to 16 kHz", "from 16 kHz"])
def test_resampler_matches_kaiser_sinc_interpolation(other_rate, direction):
    rates = (other_rate, RATE) if direction == "to 16 kHz" else (RATE, other_rate)
    expected = torchaudio.functional.resample(
        NOISE.double(), *rates, lowpass_filter_width=32, rolloff=0.97, resampling_method="sinc_interp_kaiser", beta=9.0
    )
    # Our window spans a whole number of taps, so it is longer than torchaudio's by under one tap on each side.
    assert_close(resample(NOISE, *rates), expected.float(), atol=2e-4, rtol=0)


@pytest.mark.parametrize(("mel_count", "min_hertz", "max_hertz"), [(64, 60.0, 6900.0), (80, 20.0, 8000.0)])
def test_mel_filters_match_kaldi(mel_count, min_hertz, max_hertz):
    expected, _ = kaldi.get_mel_banks(mel_count, mel.FFT_SIZE, RATE, min_hertz, max_hertz, 100.0, -500.0, 1.0)
    expected = F.pad(expected, (0, 1))  # Kaldi omits the Nyquist bin
    assert_close(mel.make_mel_filters(mel_count, min_hertz, max_hertz), expected.T, atol=5e-5, rtol=0)


@pytest.mark.parametrize(("mel_count", "coefficient_count"), [(64, 17), (40, 40)])
def test_dct_matrix_matches_orthonormal_dct(mel_count, coefficient_count):
    expected = torchaudio.functional.create_dct(coefficient_count, mel_count, "ortho")
    assert_close(make_dct_matrix(mel_count, coefficient_count, torch.device("cpu")), expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("signal", ["speech", "noise"])
def test_fbank_matches_wespeaker_front_end(signal):
    waveform = torch.from_numpy(load_speech("john"))[None] if signal == "speech" else 0.05 * NOISE[:1]
    expected = kaldi.fbank(waveform.double() * 2**15, num_mel_bins=80, window_type="hamming", dither=0.0)
    expected = expected - expected.mean(0)
    assert_close(compute_kaldi_fbank(waveform)[0], expected.float(), atol=1e-3, rtol=0)
