"""Synthesize the demo corpus in speechmc/data/voices from sentences.txt.

    pip install piper-tts huggingface_hub
    python scripts/make_voices.py

Piper is not seeded, so each run gives slightly different waveforms of the same sentences.
Rebuild the generic prior afterwards with make_generic_prior.py.
"""

import argparse
from pathlib import Path

import numpy as np
import soundfile
import torch
from huggingface_hub import hf_hub_download
from piper import PiperVoice

from speechmc.dsp.resample import resample

SENTENCES_PATH = Path(__file__).with_name("sentences.txt")
CORPUS_DIRECTORY = Path(__file__).parents[1] / "speechmc" / "data" / "voices"
RATE = 16_000
ENROLLMENT_SENTENCE_COUNT = 20  # the remaining sentences are the test set
MODEL_REPOSITORY = "rhasspy/piper-voices"
MODEL_FILES = {
    "cori": "en/en_GB/cori/high/en_GB-cori-high.onnx",
    "john": "en/en_US/john/medium/en_US-john-medium.onnx",
    "ljspeech": "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output-directory", type=Path, default=CORPUS_DIRECTORY, help="default: speechmc/data/voices")
    output_directory = parser.parse_args().output_directory
    sentences = SENTENCES_PATH.read_text(encoding="utf-8").splitlines()
    for speaker_name, model_file in MODEL_FILES.items():
        model_path = hf_hub_download(MODEL_REPOSITORY, model_file)
        config_path = hf_hub_download(MODEL_REPOSITORY, f"{model_file}.json")
        synthesizer = PiperVoice.load(model_path, config_path)
        for index, sentence in enumerate(sentences):
            waveform = np.concatenate([chunk.audio_float_array for chunk in synthesizer.synthesize(sentence)])
            waveform = 0.5 * resample(torch.from_numpy(waveform), synthesizer.config.sample_rate, RATE).numpy()
            subset = "enroll" if index < ENROLLMENT_SENTENCE_COUNT else "test"
            path = output_directory / subset / speaker_name / f"{index:02d}.opus"
            path.parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(path, waveform, RATE, format="OGG", subtype="OPUS", compression_level=0.89)


if __name__ == "__main__":
    main()
