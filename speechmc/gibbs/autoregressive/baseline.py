"""`sampler=ml`: the maximum-likelihood baseline of section 5.2."""

import torch
from torch import Tensor

from speechmc.config.samplers import MaximumLikelihood
from speechmc.dsp.lpc import compute_lpc
from speechmc.gibbs.autoregressive import speakers
from speechmc.gibbs.autoregressive.framing import Framing, split_into_frames
from speechmc.gibbs.protocol import Capabilities, Inference, Request
from speechmc.inference.randomness import Randomness
from speechmc.library import Library


def compute_log_likelihood(mixtures: speakers.SpeakerMixtures, framing: Framing) -> Tensor:
    """Return log p(A | speaker) (batch, speaker), where A are the noisy frames' Levinson-Durbin coefficients."""
    coefficients = compute_lpc(framing.frames, mixtures.order)
    frame_log_likelihood = mixtures.compute_log_joint(coefficients).logsumexp(-1)
    return (frame_log_likelihood * framing.valid_mask[..., None]).sum(1)


class MaximumLikelihoodIdentifier:
    """Scores each speaker on the AR coefficients of the noisy frames. It does not enhance."""

    make_model_spec = staticmethod(speakers.make_model_spec)

    def __init__(self, settings: MaximumLikelihood, library: Library, device: torch.device) -> None:
        self.settings = settings
        self.mixtures = speakers.load_mixtures(library, settings, device)
        memory_factor = 2 * speakers.estimate_memory_scale(library, settings)
        self.capabilities = Capabilities(enhances=False, provides_posterior=False, memory_factor=memory_factor)

    def infer(self, request: Request, randomness: Randomness) -> Inference:
        """Return each speaker's log-likelihood as the evidence. `randomness` is unused."""
        framing = split_into_frames(request.audio, self.settings.frame_length, overlap=False)
        return Inference(evidence=compute_log_likelihood(self.mixtures, framing))
