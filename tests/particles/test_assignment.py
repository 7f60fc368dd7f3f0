"""The assigner within `filter=adapted`."""

import numpy as np
import torch

from speechmc import Adapted
from speechmc.inference.memory import index_fields
from speechmc.inference.randomness import Randomness
from speechmc.particles.adapted import assignment
from speechmc.particles.adapted.filter import AdaptedFilter
from speechmc.particles.spectra import synthesize_sources
from tests.helpers import load_speech, si_sdr


@torch.inference_mode()
def test_assigner_reduces_error_when_chains_track_wrong_speakers(library):
    adapted_filter = AdaptedFilter(Adapted(particles=64), library, torch.device("cpu"))
    # Swap the chains' models. The assigner's target speakers keep the requested order.
    adapted_filter.speaker_models = index_fields(adapted_filter.speaker_models, torch.tensor([1, 0, 2]))
    pairs = [[load_speech("cori", index, 1.5), load_speech("john", index + 1, 1.5)] for index in range(3)]
    sources = torch.tensor(np.array(pairs))
    sources /= sources.sum(1).std(1)[:, None, None]
    audio = sources.sum(1)
    speakers = torch.tensor([[0, 1]]).expand(len(audio), -1)

    def compute_mean_si_sdr(estimates):
        return np.mean([si_sdr(*pair) for pair in zip(estimates.flatten(0, 1), sources.flatten(0, 1))])

    output = adapted_filter.compute_masks(audio, speakers, Randomness(0))
    unassigned = synthesize_sources(output.mixture, output.masks)
    assigned = adapted_filter.separate(audio, speakers, Randomness(0)).sources
    # The improvement is 21 to 22 dB over eight seeds.
    assert compute_mean_si_sdr(assigned) > compute_mean_si_sdr(unassigned) + 10


@torch.inference_mode()
def test_assigner_features_do_not_depend_on_embedding_scale(library, monkeypatch):
    adapted_filter = AdaptedFilter(Adapted(particles=16), library, torch.device("cpu"))
    audio = torch.from_numpy(20 * (load_speech("cori", 0, 0.3) + load_speech("john", 1, 0.3)))[None]
    embedder = assignment.load_embedder(audio.device)

    def compute_features(scale):
        monkeypatch.setattr(assignment, "load_embedder", lambda device: lambda power: scale * embedder(power))
        return adapted_filter.compute_masks(audio, torch.tensor([[0, 1]]), Randomness(0)).assigner_features

    torch.testing.assert_close(compute_features(10), compute_features(1), rtol=1e-4, atol=1e-4)
