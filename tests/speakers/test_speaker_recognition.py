import numpy as np
import pytest
import torch

import speechmc
from speechmc import Library, Settings
from speechmc.dsp.mel import compute_mel_power
from speechmc.dsp.resample import resample
from speechmc.engine.engine import Engine
from speechmc.engine.enrollment_validation import validate_enrollment
from speechmc.speakers import onnx_encoder, pretrained
from speechmc.speakers.profiles import load_embedder
from tests.helpers import (
    RATE,
    SPEAKER_NAMES,
    add_noise,
    filter_telephone_band,
    load_enrollment,
    load_speech,
    write_audio,
    write_tiny_encoder,
)

CLIPS = [add_noise(load_speech(name), 15) for name in SPEAKER_NAMES]


def change_speed(audio, speed):
    return resample(torch.from_numpy(audio), round(RATE * speed), RATE).numpy()


def test_identification_scales_to_fifteen_speakers(library):
    speeds = (0.75, 0.87, 1.15, 1.3)
    variants = {f"{name} {speed}": (name, speed) for name in SPEAKER_NAMES for speed in speeds}
    enrollments = {
        key: change_speed(np.concatenate(load_enrollment(name, 4)), speed) for key, (name, speed) in variants.items()
    }
    base_library = Library({name: library[name] for name in SPEAKER_NAMES})
    large_library = speechmc.enroll(enrollments, sample_rate=RATE, library=base_library)
    clips = [add_noise(change_speed(load_speech(name, 0, 3), speed), 15) for name, speed in variants.values()]
    results = speechmc.enhance(CLIPS + clips, RATE, large_library)
    assert len(large_library) == 15
    assert sum(result.closest == name for result, name in zip(results, large_library.names)) >= 14
    constrained = speechmc.identify(CLIPS[0], RATE, large_library, prior={"john 1.3": 1.0}, closed_set=True)
    assert constrained.closest == "john 1.3"
    mixture = load_speech("cori", 2, 1.5) + load_speech("john", 3, 1.5)
    assert speechmc.separate(mixture, RATE, large_library, count=2, closed_set=True).speakers == ("cori", "john")


def test_narrowband_enrollment_does_not_affect_other_speakers(library):
    wideband_speakers = {name: library[name] for name in SPEAKER_NAMES[:2]}
    narrowband_speech = {"ljspeech": [filter_telephone_band(audio) for audio in load_enrollment("ljspeech", 12)]}
    mixed_library = speechmc.enroll(narrowband_speech, sample_rate=RATE, library=Library(wideband_speakers))
    expected_results = speechmc.enhance(CLIPS, RATE, library)
    results = speechmc.enhance(CLIPS, RATE, mixed_library)
    assert tuple(result.closest for result in results) == SPEAKER_NAMES
    for expected, result in zip(expected_results[:2], results):
        assert result.probability == pytest.approx(expected.probability, abs=0.05)
        assert np.std(result.audio - expected.audio) < 0.05 * expected.audio.std()


def test_enrollment_validation_detects_mixed_and_duplicate_speakers(library):
    report = validate_enrollment(library, SPEAKER_NAMES, Settings())
    assert report.mixed_enrollments == []
    assert report.duplicate_pairs == []

    john_speech = load_enrollment("john", 16)
    enrollments = {
        "both": load_enrollment("cori", 6) + load_enrollment("ljspeech", 6),
        "john": john_speech[:8],
        "jon": john_speech[8:],
    }
    report = validate_enrollment(speechmc.enroll(enrollments, sample_rate=RATE), list(enrollments), Settings())
    assert report.mixed_enrollments == ["both"]
    assert report.duplicate_pairs == [("john", "jon")]


def test_encoder_weight_follows_discriminative_power(library_file):
    library = Library.load(library_file)
    batch_sizes = []

    def embed_speaker(waveforms):
        batch_sizes.append(len(waveforms))
        mel_power = compute_mel_power(waveforms / waveforms.std(1, keepdim=True))
        return load_embedder(waveforms.device)(mel_power).sum(1)

    def embed_raw_samples(waveforms):
        return waveforms[:, 1000:1064].numpy()

    baseline = speechmc.identify(CLIPS, RATE, library, settings=Settings(encoder=None))
    informative = speechmc.identify(CLIPS, RATE, library, settings=Settings(encoder=embed_speaker))
    uninformative = speechmc.identify(CLIPS, RATE, library, settings=Settings(encoder=embed_raw_samples))
    assert tuple(result.speaker for result in informative) == SPEAKER_NAMES
    assert batch_sizes[-1] == len(CLIPS)
    assert [result.posterior for result in uninformative] == [result.posterior for result in baseline]
    assert Engine(library, Settings(encoder=embed_speaker)).diarizer.encoder_weight > 0.5
    with pytest.raises(speechmc.SpeechMCError, match="must return"):
        speechmc.identify(CLIPS, RATE, library, settings=Settings(encoder=lambda waveforms: waveforms[0]))


def test_library_stores_hub_encoder_name_but_not_file_path(command, library_file, tmp_path, monkeypatch):
    encoder_path = write_tiny_encoder(tmp_path / "tiny, é.onnx")
    downloaded_revisions = []

    def download_model(model):
        downloaded_revisions.append(model.revision)
        return encoder_path

    def assert_identify_succeeds(*overrides):
        status, _, errors = command("identify", "a.wav", "-l", "lib", *overrides)
        assert status == 0
        assert errors == ""

    Library.load(library_file).save("lib")
    write_audio(tmp_path / "more.wav", load_speech("john", 2, 5))
    write_audio(tmp_path / "a.wav", CLIPS[1])
    assert_identify_succeeds(f"encoder={encoder_path}")
    assert command("enroll", "more.wav", "--name", "john", "-l", "lib", f"encoder={encoder_path}")[0] == 0
    assert str(tmp_path).encode() not in (tmp_path / "lib").read_bytes()
    status, output, errors = command("identify", "a.wav", "-l", "lib")
    assert status == 0
    assert "john" in output
    assert "encoder=FILE.onnx" in errors

    monkeypatch.setattr(pretrained, "_download_model", download_model)
    assert command("enroll", "more.wav", "--name", "john", "-l", "lib", "encoder=wespeaker")[0] == 0
    downloaded_revisions.clear()
    assert_identify_succeeds("encoder=none")
    assert not downloaded_revisions
    assert_identify_succeeds()
    assert len(downloaded_revisions[0]) == 40  # a full commit hash


def test_invalid_encoder_file_is_rejected(library, tmp_path):
    (tmp_path / "text.onnx").write_text("words")
    for name, message in (("text.onnx", "not an ONNX model"), ("absent.onnx", "there is no")):
        with pytest.raises(speechmc.SpeechMCError, match=message):
            speechmc.identify(CLIPS, RATE, library, settings=Settings(encoder=tmp_path / name))


def compute_reference_fbank(waveform):
    """Compute Kaldi's mean-normalized filterbank features frame by frame, in float64."""
    samples = waveform.astype(float) * 2**15
    mels = 1127 * np.log1p(np.r_[20, 8000, np.arange(257) * RATE / 512] / 700)  # the two band limits, then the bins
    edges = np.linspace(mels[0], mels[1], 82)
    filters = (1 - np.abs(mels[2:, None] - edges[1:-1]) / (edges[1] - edges[0])).clip(0)
    log_energies = []
    for start in range(0, len(samples) - 399, 160):
        frame = samples[start : start + 400]
        frame = frame - frame.mean()
        frame = (frame - 0.97 * np.r_[frame[0], frame[:-1]]) * np.hamming(400)
        power = np.abs(np.fft.rfft(frame, 512)) ** 2
        log_energies.append(np.log(power @ filters))
    return log_energies - np.mean(log_energies, 0)


def test_fbank_matches_kaldi_reference():
    waveform = load_speech("john", 0, 0.2)
    actual = onnx_encoder.compute_kaldi_fbank(torch.from_numpy(waveform)[None])[0]
    np.testing.assert_allclose(actual, compute_reference_fbank(waveform), atol=2e-3)
