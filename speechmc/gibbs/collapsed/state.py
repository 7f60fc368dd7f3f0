"""The state of the Markov chains, and the statistics of a step."""

from typing import NamedTuple

from torch import Tensor

from speechmc.gibbs.collapsed.model import Acoustics
from speechmc.gibbs.collapsed.spectra import FrameStates


class Position(NamedTuple):
    """The values of the latent variables, and their log-likelihood. Every field starts with (batch, chain)."""

    candidate_index: Tensor  # the speaker's index in the shortlist
    acoustics: Acoustics
    log_leakage: Tensor
    frame_states: FrameStates
    log_likelihood: Tensor


class Curvature(NamedTuple):
    """The curvature that the Newton proposals assume. `Kernel.init` computes it, and no step changes it."""

    noise_information: Tensor  # (batch, chain, band): the Fisher information of the log noise
    channel_whitening: Tensor  # (batch, chain, term, term): the inverse Cholesky factor of the channel's curvature
    channel_precision: Tensor  # (batch, chain, term): of the Gaussian that approximates the channel's prior


class ChainState(NamedTuple):
    """A position with its cached precision."""

    position: Position
    precision: Tensor  # (batch, chain, frame, band): weight / V
    curvature: Curvature


class AcceptanceRates(NamedTuple):
    """The fraction (batch, chain) of each Metropolis-Hastings update's proposals that were accepted."""

    codewords: Tensor
    noise: Tensor
    channel: Tensor
