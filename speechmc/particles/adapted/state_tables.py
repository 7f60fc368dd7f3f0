"""The state space of a chain: each of the speaker's codewords at each pitch, and silence.

There are over ten thousand states, so their spectra are never all materialized. A spectrum is the sum of three
envelopes times three excitations, and its inner products are computed from those factors.
"""

import json
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.data import FILTER_PARAMETERS_PATH
from speechmc.dsp import cepstrum
from speechmc.particles.adapted.pooling import pool_bands
from speechmc.particles.adapted.speaker_model import EXCITATION_COUNT, SpeakerModel, get_excitations
from speechmc.particles.spectra import MEL_COUNT, get_envelope_basis

SILENT_LOG_GAIN = -8.0  # of the silent state, which is the last codeword at the last pitch
_VOICED_SILENCE_LOG_PRIOR = -50.0  # excludes the silent codeword at every other pitch
_RESOLVED_BAND_COUNT = 100  # up to about 1.5 kHz, where harmonics are resolved
_COMB_COUNT = EXCITATION_COUNT - 1
_PAIR_COUNT = 6  # unordered pairs of excitations, with repetition


class FilterParameters(NamedTuple):
    """The likelihood is tempered, and these temper the other terms to match. scripts/fit_filter.py fits them."""

    state_prior: float  # this and the next three are exponents on the corresponding probabilities
    codeword_transition: float
    pitch_transition: float
    gain_prior: float
    gain_step: float  # a factor on `SpeakerModel.gain_step`
    detail: float  # an exponent on the envelopes' correction, part of which is specific to the enrollment microphone
    sharpness: float  # the bonus for the sharp comb, which a squared error disfavours relative to the wide one
    silence: float  # the log prior of the silent state; that of a speech state is about -5


def load_filter_parameters() -> FilterParameters:
    """Read the bundled parameters."""
    return FilterParameters(**json.loads(FILTER_PARAMETERS_PATH.read_text()))


class Codewords(NamedTuple):
    """The factors of the state spectra, on the separation bands or on the pooled bands."""

    envelopes: Tensor  # (batch, chain, codeword, excitation * band)
    combs: Tensor  # (pitch, comb * band): the excitations other than noise, which is one
    magnitude_sum: Tensor  # (batch, chain, pitch, codeword): each state's magnitude, summed over the separation bands

    def compute_spectra(self, codeword: Tensor, pitch: Tensor, gain: Tensor | float = 1.0) -> Tensor:
        """Return magnitudes (batch, chain, state, band) whose sum over the separation bands is `gain`.

        Args:
            codeword, pitch, gain: (batch, chain, state).
        """
        envelopes = gather_rows(self.envelopes, codeword).chunk(EXCITATION_COUNT, -1)
        combs = F.embedding(pitch, self.combs).chunk(_COMB_COUNT, -1)
        magnitude = torch.addcmul(envelopes[-1], envelopes[0], combs[0])
        magnitude.addcmul_(envelopes[1], combs[1])
        return magnitude.mul_((gain / gather_states(self.magnitude_sum, codeword, pitch))[..., None])


class StateTables(NamedTuple):
    """The tempered models of both chains. The last codeword is silence.

    The fields from `envelope_pairs` on have leading axes (batch, chain), and their bands are pooled.
    """

    codewords: Codewords  # for the likelihood and the masks
    pooled_codewords: Codewords  # for the proposal
    excitation_pairs: Tensor  # (pitch, pair * band): the pairwise products of the excitations
    envelope_pairs: Tensor  # (codeword, pair * band): those of the envelopes
    log_prior: Tensor  # (pitch, codeword)
    sharpness_bonus: Tensor  # (pitch, codeword): added to the log-likelihood, per unit of frame weight
    codeword_transition: Tensor  # (previous codeword, codeword)
    pitch_transition: Tensor  # (previous pitch, pitch)
    gain_mean: Tensor  # (codeword,)
    gain_precision: Tensor  # (codeword,)
    gain_step: Tensor  # (1,)
    prototypes: Tensor  # (band, prototype * pitch): the spectrum of each prototype at every pitch
    prototype_log_prior: Tensor  # (prototype, pitch)

    @property
    def codeword_count(self) -> int:
        """The number of codewords, including silence."""
        return self.gain_mean.shape[2]

    def compute_inner_products(self, pitch: Tensor, probes: Tensor, band_weight: Tensor) -> tuple[Tensor, Tensor]:
        """Return inner products of the unnormalized spectra of all codewords at each `pitch`.

        Args:
            pitch: (batch, chain, pitch): indices into the pitch grid.
            probes: (batch, chain, probe, band).
            band_weight: (batch, band).

        Returns:
            The products with `probes` (batch, chain, probe, pitch * codeword), and each spectrum's product with
            itself under `band_weight` (batch, chain, 1, pitch * codeword).
        """
        # The noise excitation is one at every pitch, so its products are computed once.
        band_count = probes.shape[3]
        comb_envelopes, noise_envelopes = self.pooled_codewords.envelopes.mT.split(_COMB_COUNT * band_count, 2)
        combs = F.embedding(pitch, self.pooled_codewords.combs).unflatten(-1, (_COMB_COUNT, -1))
        weighted_combs = (probes[:, :, :, None, None] * combs[:, :, None]).flatten(4).flatten(2, 3)
        products = (weighted_combs @ comb_envelopes).unflatten(2, (probes.shape[2], -1))
        products += (probes @ noise_envelopes)[:, :, :, None]

        excitation_pairs = F.embedding(pitch, self.excitation_pairs).unflatten(-1, (_PAIR_COUNT, -1))
        energy = excitation_pairs.mul_(band_weight[:, None, None, None]).flatten(3) @ self.envelope_pairs.mT
        return products.flatten(3), energy.flatten(2)[:, :, None]


def build_state_tables(model: SpeakerModel, parameters: FilterParameters) -> StateTables:
    """Temper `model`, whose leading axes are (batch, chain), by `parameters`, and append the silent state."""
    device = model.cepstra.device
    excitations = get_excitations(device)
    log_prior = model.log_prior.float()
    envelopes = cepstrum.invert_mfcc(model.cepstra, get_envelope_basis(MEL_COUNT, device))
    envelopes = envelopes * (parameters.detail * model.log_correction.float()).exp()
    envelopes = F.pad(envelopes, (0, 0, 0, 0, 0, 1), value=1.0)
    magnitude_sum = excitations.flatten(1) @ envelopes.flatten(-2).mT
    pooled_excitations = pool_bands(excitations)
    pooled_envelopes = pool_bands(envelopes)

    # Subscripts: s prototype, k codeword, j excitation, p pitch, b band.
    prototype_envelopes = torch.einsum("...sk,...kjb->...sjb", model.prototype_weights, pooled_envelopes[:, :, :-1])
    prototypes = torch.einsum("...sjb,pjb->...bsp", prototype_envelopes, pooled_excitations)
    prototype_prior = model.prototype_weights.sign() @ log_prior.exp().mT + 1e-20

    log_prior = F.pad(parameters.state_prior * log_prior, (0, 1), value=_VOICED_SILENCE_LOG_PRIOR)
    log_prior[..., -1, -1] = parameters.silence
    excitation_sums = torch.einsum(
        "...kjb,pjb->j...pk", envelopes[..., :_RESOLVED_BAND_COUNT], excitations[..., :_RESOLVED_BAND_COUNT]
    )
    return StateTables(
        codewords=Codewords(envelopes.flatten(-2), excitations[:, :-1].flatten(1).contiguous(), magnitude_sum),
        pooled_codewords=Codewords(
            pooled_envelopes.flatten(-2), pooled_excitations[:, :-1].flatten(1).contiguous(), magnitude_sum
        ),
        excitation_pairs=_multiply_pairs(pooled_excitations),
        envelope_pairs=_multiply_pairs(pooled_envelopes),
        log_prior=log_prior,
        sharpness_bonus=(parameters.sharpness * excitation_sums[0] / excitation_sums.sum(0)).contiguous(),
        codeword_transition=F.pad(model.codeword_transition**parameters.codeword_transition, (0, 1, 0, 1), value=1.0),
        pitch_transition=model.pitch_transition**parameters.pitch_transition,
        gain_mean=F.pad(model.gain_mean, (0, 1), value=SILENT_LOG_GAIN),
        gain_precision=parameters.gain_prior / F.pad(model.gain_variance, (0, 1), value=1.0),
        gain_step=parameters.gain_step * model.gain_step,
        prototypes=prototypes.flatten(-2).contiguous() + 1e-9,
        prototype_log_prior=parameters.state_prior * prototype_prior.log(),
    )


def gather_states(table: Tensor, codeword: Tensor, pitch: Tensor) -> Tensor:
    """Return the entries (batch, chain, state) of `table` (batch, chain, pitch, codeword) at `codeword` and `pitch`."""
    return table.flatten(2).gather(2, torch.add(codeword, pitch, alpha=table.shape[3]))


def gather_rows(table: Tensor, index: Tensor) -> Tensor:
    """Return table[..., index, :] for `table` (..., row, column) and `index` (..., count). Faster than `gather`."""
    rows = table.flatten(0, -2)
    first_row = torch.arange(0, rows.shape[0], table.shape[-2], device=index.device).view(*index.shape[:-1], 1)
    return F.embedding(index + first_row, rows)


def _multiply_pairs(factors: Tensor) -> Tensor:
    """Return the pairwise products (..., pair * band) of `factors` (..., excitation, band).

    They are scaled so that the dot product of the results for x and y is the sum over bands of (sum_j x_j y_j)^2.
    """
    return torch.cat([factors.square(), 2**0.5 * factors * factors.roll(1, -2)], -2).flatten(-2)
