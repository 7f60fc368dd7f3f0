"""Fit the generic speaker model, speechmc/data/generic.safetensors: codebooks of equal crops of every speaker.

python scripts/make_generic_prior.py CORPUS
"""

import numpy as np
import torch
from augmentation import remove_pauses, sample_crop
from safetensors.numpy import save_file
from training_data import add_output_option, load_training_data, make_parser

from speechmc.config.samplers import Collapsed
from speechmc.data import GENERIC_PRIOR_PATH
from speechmc.dsp.bands import BAND_COUNT
from speechmc.dsp.stft import RATE
from speechmc.gibbs.collapsed.codebook import extract_training_frames, fit_codebooks

SECONDS_PER_SPEAKER = 10
KMEANS_STEPS = 12


def main() -> None:
    parser = make_parser(__doc__)
    add_output_option(parser, GENERIC_PRIOR_PATH)
    arguments = parser.parse_args()
    arguments.output_directory.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    frames = []
    for sessions in load_training_data(arguments).speakers.values():
        speech = remove_pauses(sample_crop(random, sessions[0], SECONDS_PER_SPEAKER * RATE))
        if len(speech):
            frames.append(extract_training_frames(torch.from_numpy(speech), (1.0, 1.0))[0])
    codebooks = fit_codebooks(torch.cat(frames), torch.zeros(BAND_COUNT), Collapsed().codewords, KMEANS_STEPS)
    save_file(codebooks, arguments.output_directory / GENERIC_PRIOR_PATH.name)


if __name__ == "__main__":
    main()
