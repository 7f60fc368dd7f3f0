"""Calibration of the speaker posterior on the bundled speakers. test_real_speech.py tests it on recorded speech."""

from itertools import combinations, product

import numpy as np

import speechmc
from speechmc import Library
from tests.helpers import RATE, SPEAKER_NAMES, add_noise, get_posterior_vector, load_speech

# (seconds, snr_db): short and noisy enough that about one decision in five is wrong
CONDITIONS = ((0.4, 10), (0.6, 10), (0.6, 0))
UTTERANCE_COUNT = 8


def test_error_count_matches_the_count_that_the_posterior_predicts(library):
    speakers = []
    clips = []
    for seed, (name, index, (seconds, snr_db)) in enumerate(product(SPEAKER_NAMES, range(UTTERANCE_COUNT), CONDITIONS)):
        speakers.append(name)
        clips.append(add_noise(load_speech(name, index, seconds), snr_db, seed))

    error_count = 0
    error_probabilities = []
    for enrolled_names in combinations(SPEAKER_NAMES, 2):  # each speaker is the unknown speaker once
        results = speechmc.identify(clips, RATE, Library({name: library[name] for name in enrolled_names}))
        for speaker, result in zip(speakers, results, strict=True):
            posterior = get_posterior_vector(result, enrolled_names)
            true_index = enrolled_names.index(speaker) if speaker in enrolled_names else len(enrolled_names)
            if posterior.argmax() != true_index:
                error_count += 1
            error_probabilities.append(1 - posterior.max())

    # If the posterior is calibrated, the errors are Bernoulli variables with these probabilities.
    error_probabilities = np.array(error_probabilities)
    expected_error_count = error_probabilities.sum()
    standard_error = np.sqrt(np.sum(error_probabilities * (1 - error_probabilities)))
    assert abs(error_count - expected_error_count) < 3.5 * standard_error
