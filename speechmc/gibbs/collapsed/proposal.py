"""The proposal distribution of each frame's state under each candidate speaker.

Scoring every frame in every state is the expensive step. It is done once per candidate, at reference values of the
acoustics. The chains draw from these tables, and the Metropolis-Hastings ratio corrects for the difference between the
reference and their position.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from speechmc.gibbs.collapsed import state_scores
from speechmc.gibbs.collapsed.model import Acoustics, Codebooks, Frames, Prior
from speechmc.gibbs.collapsed.spectra import FrameStates, Spectra
from speechmc.inference.acceleration import bind_step
from speechmc.inference.memory import index_fields, split_into_tiles

GROUP_SIZE = 16  # a state is drawn in two stages, group and then member, which avoids a cumulative sum over all states
# Every state's weight is at least this fraction of the largest, divided by the number of states, so that a poor
# reference excludes none.
DEFENSIVE_MASS = 0.02
_CDF_STRIDE = 2.0  # separates the candidates' CDFs, so that one binary search serves all of them
_MIN_QUANTILE = 1e-5  # keeps a quantile above zero after the candidate's offset is added
_GAIN_EM_ITERATIONS = 3
UNIFORMS_PER_STATE_DRAW = 2  # for the group and the member
UNIFORMS_PER_MIXTURE_DRAW = 1 + UNIFORMS_PER_STATE_DRAW  # the first selects the source


class Proposal(NamedTuple):
    """The tables that `build_proposal` computes."""

    codebooks: Codebooks
    speaker_index: Tensor  # (batch, candidate): the shortlist, as rows of `codebooks`
    # (batch, candidate, term): the EM estimates. The level is zero, since a chain's level is relative to the estimate.
    channel_coefficients: Tensor
    scales: Tensor  # (batch, candidate * gain, band): the response at the EM estimate, times each gain
    gain_log_prior: Tensor  # (batch, candidate, gain): relative to a uniform prior
    # The fields above are part of the target density. Those below affect only the efficiency of the chains.
    reference: Acoustics  # one hypothesis, the centre of the tables; its channel is an offset from the EM estimates
    log_evidence: Tensor  # (batch, frame, candidate): each source's log-likelihood, up to a constant per frame
    group_cdf: Tensor  # (batch, frame, candidate * group): the CDF of candidate c runs from 2 c to 2 c + 1
    member_weights: Tensor  # (batch, frame, candidate * group, member), in bfloat16

    @property
    def spectra(self) -> Spectra:
        """The spectra of the states that these tables propose."""
        return Spectra(self.codebooks.codewords.flatten(0, 1), self.scales[:, None])

    def select_rows(self, indices: slice | Tensor) -> "Proposal":
        """Return the tables of the recordings `indices`."""
        return Proposal(
            codebooks=self.codebooks,
            speaker_index=self.speaker_index[indices],
            channel_coefficients=self.channel_coefficients[indices],
            scales=self.scales[indices],
            gain_log_prior=self.gain_log_prior[indices],
            reference=index_fields(self.reference, indices),
            log_evidence=self.log_evidence[indices],
            group_cdf=self.group_cdf[indices],
            member_weights=self.member_weights[indices],
        )

    def sample_mixture(self, source_prior: Tensor, uniform: Tensor) -> FrameStates:
        """Draw each frame's source, and then its state.

        Args:
            source_prior: (batch, hypothesis, candidate).
            uniform: (batch, hypothesis, UNIFORMS_PER_MIXTURE_DRAW, frame).
        """
        batch_size, hypothesis_count, candidate_count = source_prior.shape
        cumulative_prior = source_prior[:, :, None].expand(-1, -1, candidate_count, -1).tril().flatten(1, 2)
        cdf = torch.bmm(cumulative_prior, self.log_evidence.mT.softmax(1))
        cdf = cdf.view(batch_size, hypothesis_count, candidate_count, -1)
        return self.sample_states(invert_short_cdf(cdf, uniform[:, :, :1]), uniform[:, :, 1:])

    def sample_alternatives(
        self, source_prior: Tensor, current: FrameStates, uniform: Tensor
    ) -> tuple[FrameStates, Tensor]:
        """Draw from the distribution of `sample_mixture`, conditional on differing from `current` (Liu, 1996).

        In faint noise most frames have one dominant state, which an independent draw would mostly repeat.

        Returns:
            The states, and the term (batch, hypothesis, frame) that the condition adds to their log acceptance ratio.
        """
        log_evidence = self.log_evidence.mT
        source_weights = source_prior.unsqueeze(3) * log_evidence.softmax(1).unsqueeze(1)

        def compute_probability_and_weight(states: FrameStates) -> tuple[Tensor, Tensor]:
            log_probability = states.log_prior - states.log_importance_weight
            probability = log_probability.sub_(log_evidence.gather(1, states.source_index)).exp_()
            return probability, probability.unsqueeze(2) * source_weights.gather(2, states.source_index.unsqueeze(2))

        current_probability, current_weight = compute_probability_and_weight(current)
        sources = torch.arange(source_prior.shape[2], device=uniform.device)[:, None]
        cdf = source_weights.cumsum(2)
        remaining_cdf = torch.where(sources < current.source_index.unsqueeze(2), cdf, cdf - current_weight)
        source_index = invert_short_cdf(remaining_cdf, uniform[:, :, :1])

        # The group's quantile skips the current state's probability, at the end of that state's group.
        codeword_count = self.codebooks.codewords.shape[1]
        table_index = (current.codeword_index % codeword_count).add_(current.scale_index, alpha=codeword_count)
        group_end = self.group_cdf.mT.gather(1, table_index // self.member_weights.shape[3])
        group_end.sub_(current.source_index, alpha=_CDF_STRIDE)
        gap = current_probability.masked_fill_(source_index != current.source_index, 0)
        quantile = uniform[:, :, 1].addcmul(uniform[:, :, 1], gap, value=-1)
        shifted_quantile = (quantile + gap).clamp_max_(1)
        quantile = torch.where(shifted_quantile > group_end, shifted_quantile, quantile)
        states = self.sample_states(source_index, torch.stack([quantile, uniform[:, :, 2]], 2), table_index)

        _, proposed_weight = compute_probability_and_weight(states)
        return states, (remaining_cdf[:, :, -1:] / (cdf[:, :, -1:] - proposed_weight)).log_().squeeze(2)

    def sample_states(self, source_index: Tensor, uniform: Tensor, excluded_index: Tensor | None = None) -> FrameStates:
        """Draw each frame's state from the table of its source.

        Args:
            source_index: (batch, hypothesis, frame).
            uniform: (batch, hypothesis, UNIFORMS_PER_STATE_DRAW, frame).
            excluded_index: (batch, hypothesis, frame): an entry of the frame's (candidate * state) row that is not
                drawn as the member of its group. The importance weights do not account for the exclusion.
        """
        group_size = self.member_weights.shape[3]
        cdf_offset = _CDF_STRIDE * source_index.mT.contiguous().to(uniform.dtype)  # (batch, frame, hypothesis)
        group_uniform, member_uniform = uniform.permute(2, 0, 3, 1).contiguous().unbind()

        group_index = torch.searchsorted(self.group_cdf, cdf_offset + group_uniform.clamp_min(_MIN_QUANTILE))
        previous_cdf = self.group_cdf.gather(2, (group_index - 1).relu_()).masked_fill_(group_index == 0, 0)
        probability = self.group_cdf.gather(2, group_index).sub_(previous_cdf.maximum(cdf_offset))

        weights = self._get_member_weights(group_index)
        total_weight = weights.sum(3)
        first_index = group_index * group_size
        if excluded_index is not None:
            offset = (excluded_index.mT - first_index).unsqueeze(3)
            member = offset.clamp(0, group_size - 1)
            weights.scatter_(3, member, weights.gather(3, member).masked_fill_(member == offset, 0))
        member_cdf = weights @ weights.new_ones(group_size, group_size).triu_()
        member_index = torch.searchsorted(member_cdf, member_uniform.unsqueeze(3) * member_cdf[..., -1:])
        probability.mul_(weights.gather(3, member_index).squeeze(3)).div_(total_weight)

        table_index = first_index.add_(member_index.squeeze(3)).mT.contiguous()
        codeword_index, scale_index, log_prior = self._decode_states(table_index, source_index)
        source_log_evidence = self.log_evidence.mT.gather(1, source_index)
        return FrameStates(
            source_index=source_index,
            codeword_index=codeword_index,
            scale_index=scale_index,
            log_prior=log_prior,
            log_importance_weight=(log_prior - probability.log_().mT).sub_(source_log_evidence),
        )

    def select_top_states(self, source_prior: Tensor, count: int) -> FrameStates:
        """Return the most probable state of each of a frame's `count` most probable groups, on the hypothesis axis.

        The result's `log_prior` includes `source_prior` (batch, frame, candidate). Its importance weight is unused.
        """
        candidate_count = self.speaker_index.shape[1]
        group_size = self.member_weights.shape[3]
        cdf = self.group_cdf.unflatten(2, (candidate_count, -1))
        group_weights = cdf.diff(dim=3, prepend=cdf[..., -1:] - 1)
        source_weights = self.log_evidence.softmax(2) * source_prior
        group_weights = group_weights.mul_(source_weights[..., None]).flatten(2)
        group_index = group_weights.topk(min(count, group_weights.shape[2]), sorted=False).indices
        source_index = group_index // cdf.shape[3]
        table_index = group_index * group_size + self._get_member_weights(group_index).max(3).indices
        codeword_index, scale_index, log_prior = self._decode_states(table_index, source_index)
        log_prior += source_prior.gather(2, source_index).log_()
        return FrameStates(
            source_index=source_index.mT,
            codeword_index=codeword_index.mT,
            scale_index=scale_index.mT,
            log_prior=log_prior.mT,
            log_importance_weight=log_prior.mT,
        )

    def _get_member_weights(self, group_index: Tensor) -> Tensor:
        """Return the weights (batch, frame, hypothesis, member) of the groups (batch, frame, hypothesis)."""
        batch_size, frame_count, group_count = self.group_cdf.shape
        frame_index = torch.arange(batch_size * frame_count, device=group_index.device).view(batch_size, frame_count, 1)
        row_index = group_index.add(frame_index, alpha=group_count)
        return torch.embedding(self.member_weights.flatten(0, 2), row_index).float()

    def _decode_states(self, table_index: Tensor, source_index: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Convert indices into a frame's (candidate * state) row to codeword indices, scale indices and log priors."""
        codeword_count = self.codebooks.codewords.shape[1]
        scale_index = table_index // codeword_count  # source * gain_count + gain
        speaker_index = self.speaker_index.gather(1, source_index.flatten(1)).view_as(source_index)
        codeword_index = table_index.add(speaker_index - scale_index, alpha=codeword_count)
        gain_log_prior = self.gain_log_prior.flatten(1).gather(1, scale_index.flatten(1)).view_as(scale_index)
        log_prior = self.codebooks.log_weight.take(codeword_index) + gain_log_prior
        return codeword_index, scale_index, log_prior


def build_proposal(
    frames: Frames,
    prior: Prior,
    codebooks: Codebooks,
    speaker_index: Tensor,
    channel_coefficients: Tensor,
    em_estimate: Acoustics,
) -> Proposal:
    """Score every frame in every state of every candidate.

    Args:
        frames: The observations.
        prior: The prior.
        codebooks: The codebooks of all speakers.
        speaker_index: (batch, candidate): rows of `codebooks`.
        channel_coefficients: (batch, candidate, term): each candidate's estimated level and channel.
        em_estimate: One hypothesis, whose noise applies to all candidates.
    """
    response = prior.compute_response(channel_coefficients)
    tables = bind_step(compute_tables, codebooks, call_count=1)(frames, speaker_index, response, em_estimate.log_noise)
    zero_level = torch.zeros_like(channel_coefficients[..., :1])
    return Proposal(
        codebooks=codebooks,
        speaker_index=speaker_index,
        channel_coefficients=torch.cat([zero_level, channel_coefficients[..., 1:]], -1),
        scales=(codebooks.gains[:, None] * response[:, :, None]).flatten(1, 2),
        reference=em_estimate._replace(channel_coefficients=torch.zeros_like(em_estimate.channel_coefficients)),
        **tables._asdict(),
    )


class Tables(NamedTuple):
    """The fields of `Proposal` that depend on the frames."""

    gain_log_prior: Tensor
    log_evidence: Tensor
    group_cdf: Tensor
    member_weights: Tensor


def compute_tables(
    codebooks: Codebooks, frames: Frames, speaker_index: Tensor, response: Tensor, log_noise: Tensor
) -> Tables:
    """Compute the tables at `response` (batch, candidate, band) and `log_noise` (batch, 1, band)."""
    batch_size, candidate_count = speaker_index.shape
    _, frame_count, band_count = frames.power.shape
    codeword_count = codebooks.codewords.shape[1]
    gain_count = len(codebooks.gains)
    state_count = codeword_count * gain_count
    group_size = math.gcd(codeword_count, GROUP_SIZE)
    noise = log_noise.exp()

    table_shape = (batch_size, frame_count, candidate_count)
    member_weights = frames.power.new_empty(*table_shape, state_count, dtype=torch.bfloat16)
    group_weights = frames.power.new_empty(*table_shape, state_count // group_size)
    max_log_joint = frames.power.new_empty(table_shape)
    for tile in split_into_tiles(batch_size, candidate_count * state_count * band_count, speaker_index.device):
        table = state_scores.score_states(
            index_fields(frames, tile),
            *state_scores.compute_state_variances(codebooks, speaker_index[tile], response[tile], noise[tile]),
        )
        max_log_joint[tile] = state_scores.exponentiate_rows_(table, DEFENSIVE_MASS / state_count)
        member_weights[tile] = table
        group_weights[tile] = table.unflatten(-1, (-1, group_size)) @ table.new_ones(group_size)

    weights_by_gain = group_weights.unflatten(-1, (gain_count, -1))  # a view of `group_weights`
    gain_prior = _estimate_gain_prior(weights_by_gain.sum(-1), frames.weight)
    weights_by_gain *= gain_prior[:, None, :, :, None]

    group_cdf, total_weight = make_group_cdf(group_weights)
    return Tables(
        gain_log_prior=gain_prior.log(),
        log_evidence=(max_log_joint + total_weight.log()) * frames.weight[..., None],
        group_cdf=group_cdf,
        member_weights=member_weights.view(batch_size, frame_count, -1, group_size),
    )


def invert_short_cdf(cdf: Tensor, uniform: Tensor) -> Tensor:
    """Return the indices (..., frame) at `uniform` (..., 1, frame) of an unnormalized `cdf` (..., category, frame)."""
    return (cdf[..., :-1, :] < uniform * cdf[..., -1:, :]).sum(-2)


def make_group_cdf(group_weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return `Proposal.group_cdf` for `group_weights` (batch, frame, candidate, group), which it overwrites.

    The second result is the sum (batch, frame, candidate) of the weights.
    """
    group_cdf = group_weights.cumsum_(-1)
    total_weight = group_cdf[..., -1].clone()
    cdf_offset = _CDF_STRIDE * torch.arange(group_cdf.shape[2], device=group_cdf.device)
    group_cdf.div_(total_weight[..., None]).add_(cdf_offset[:, None])
    return group_cdf.flatten(2), total_weight


def _estimate_gain_prior(likelihood: Tensor, frame_weight: Tensor) -> Tensor:
    """Estimate each gain's prior (batch, candidate, gain), relative to a uniform one, by EM with add-one smoothing.

    Vocal effort is constant for seconds at a time, which is most apparent with the correct speaker's codewords.
    `likelihood` is (batch, frame, candidate, gain), and `frame_weight` is (batch, frame).
    """
    counts = torch.ones_like(likelihood[:, :1])
    for _ in range(_GAIN_EM_ITERATIONS):
        joint = likelihood * counts
        responsibility = joint * (frame_weight[..., None, None] / joint.sum(-1, keepdim=True))
        counts = responsibility.sum(1, keepdim=True) + 1
    return (counts / counts.mean(-1, keepdim=True))[:, 0]
