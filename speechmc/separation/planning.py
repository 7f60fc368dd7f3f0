"""Planning the tracks of each recording, and choosing the speech from which the filter models each speaker."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from speechmc.batching.blocks import Tag
from speechmc.batching.transfers import HOST, move_to_device
from speechmc.diarization.labeling import generate_guest_labels
from speechmc.dsp import stft
from speechmc.dsp.steps import SUBSTEP_SAMPLES, SUBSTEP_SECONDS, SUBSTEPS_PER_STEP
from speechmc.library import Library, Speaker
from speechmc.results import compute_talk_time
from speechmc.separation.block_reader import BlockReader, MaskedBlock, SeparationInput, apply_stored_masks
from speechmc.separation.fallback_speakers import add_fallback_speakers, make_padded_speaker
from speechmc.separation.pair_selection import compute_pair_scores, select_best_pair
from speechmc.separation.plan import SeparationPlan, plan_from_turns, plan_full_overlap
from speechmc.separation.turns import clip_turns

# Above these fractions of overlap, too little single-speaker speech is left for diarization.
_MAX_OVERLAP = 0.35
_MAX_CONSTRAINED_OVERLAP = 0.2  # with a closed set, or a stated count of two
_MAX_SHORT_OVERLAP = 0.05  # in a short clip with a closed set; a single speaker seldom exceeds it
_MIN_DIARIZATION_SECONDS = 3.0  # the turns of two speakers cannot be found in a shorter clip

# The single-speaker speech from which a speaker is modelled as recorded, in substeps: 3 s, 8 s and 16 s.
_MIN_GUEST_SUBSTEPS = round(3.0 * stft.RATE / SUBSTEP_SAMPLES)  # less is padded with the bundled speech
_MIN_ENROLLED_SUBSTEPS = round(8.0 * stft.RATE / SUBSTEP_SAMPLES)  # with less, the enrollment speech is used
_MAX_ADAPTATION_SUBSTEPS = round(16.0 * stft.RATE / SUBSTEP_SAMPLES)

_IDENTIFIED_LOG_PRIOR = 100.0  # large enough to put a speaker whom the diarizer identified in the pair


class _EnhancedBlock(NamedTuple):
    audio: Tensor  # (sample,): mono at 16 kHz, at its own level
    channel_power: Tensor  # (channel, substep), on the host


@dataclass(frozen=True)
class SeparationPlanner:
    """Turns diarized recordings into `SeparationPlan`s. It reads a recording again only if it has several speakers."""

    library: Library
    reader: BlockReader

    def plan_recordings(self, inputs: Sequence[SeparationInput[Tag]]) -> dict[SeparationInput[Tag], SeparationPlan]:
        """Return the plan of each of `inputs`."""
        plans = {item: self._plan_turns(item) for item in inputs}
        overlapped = {item for item in inputs if _is_fully_overlapped(item)}
        # Close microphones separate any amount of overlap, so they are looked for before a pair is assumed.
        plans |= self._refine_plans(
            {item: plan for item, plan in plans.items() if item not in overlapped or item.has_distinct_channels}
        )

        unknown_pairs = {}
        for item in inputs:
            if item not in overlapped or plans[item].microphones:
                continue
            named_speakers = self._list_named_speakers(item)
            if len(named_speakers) == 2:
                enrollments = [self.library[name] for name in named_speakers]
                plans[item] = plan_full_overlap(dict.fromkeys(named_speakers, 1.0), enrollments, item.duration_seconds)
            elif item.labels.turns:
                unknown_pairs[item] = plans[item]
        return plans | self._plan_unknown_pairs(unknown_pairs) if unknown_pairs else plans

    def _plan_turns(self, item: SeparationInput[Tag]) -> SeparationPlan:
        """Plan from the user's turns or, without those, from the diarization."""
        if item.recording.turns is not None:
            turns = clip_turns(item.recording.turns, item.duration_seconds)
            return plan_from_turns(list(compute_talk_time(turns)), turns, item.labels.turns, item.duration_seconds)
        speakers = list(dict.fromkeys([*self._list_named_speakers(item), *item.labels.speakers]))
        return plan_from_turns(speakers, item.labels.turns, (), item.duration_seconds)

    def _list_named_speakers(self, item: SeparationInput[Tag]) -> list[str]:
        return [self.library.names[index] for index in item.recording.prior.named_speakers]

    def _plan_unknown_pairs(
        self, plans: Mapping[SeparationInput[Tag], SeparationPlan]
    ) -> dict[SeparationInput[Tag], SeparationPlan]:
        """Replace `plans` by fully overlapped ones, for the most probable pair of speakers in each recording."""
        candidates = self.library if len(self.library) >= 2 else add_fallback_speakers(self.library)

        def score_blocks(blocks: list[MaskedBlock[Tag]]) -> list[Tensor]:
            mixtures = [block.audio for block in self._enhance_blocks(blocks)]
            return compute_pair_scores(candidates, self.reader.batcher.device, mixtures)

        total_scores: dict[SeparationInput[Tag], Tensor] = {}
        for block, scores in self.reader.map_readable_blocks(score_blocks, list(plans)):
            total_scores[block.source] = scores + total_scores.get(block.source, 0)
        return {item: self._plan_pair(item, plans[item], candidates, scores) for item, scores in total_scores.items()}

    def _plan_pair(
        self, item: SeparationInput[Tag], turn_plan: SeparationPlan, candidates: Library, pair_scores: Tensor
    ) -> SeparationPlan:
        """A speaker of the best pair keeps its name only in a closed set, or if the diarizer identified it too."""
        prior = item.recording.prior
        names = candidates.names
        if prior.closed_set:
            identified = self.library.names
            log_prior = torch.from_numpy(prior.log_prior[:-1])
        else:
            identified = [name for name in turn_plan.speakers if name in self.library]
            log_prior = torch.tensor([_IDENTIFIED_LOG_PRIOR if name in identified else 0.0 for name in names])
        pair = {names[index]: probability for index, probability in select_best_pair(pair_scores, log_prior).items()}
        named = [name for name in pair if name in identified]
        unnamed = [name for name in pair if name not in identified]
        guest_labels = generate_guest_labels(self.library.names)
        labels = {name: pair[name] for name in named} | {next(guest_labels): 1.0 for _ in unnamed}
        return plan_full_overlap(labels, [candidates[name] for name in named + unnamed], item.duration_seconds)

    def _refine_plans(
        self, plans: Mapping[SeparationInput[Tag], SeparationPlan]
    ) -> dict[SeparationInput[Tag], SeparationPlan]:
        """Return the `plans` that have turns of several speakers, completed from the enhanced audio."""
        surveys = {
            item: _RecordingSurvey(plan) for item, plan in plans.items() if plan.speech_activity.any(1).sum() > 1
        }
        for block, enhanced in self.reader.map_readable_blocks(self._enhance_blocks, list(surveys)):
            surveys[block.source].add_block(block, enhanced)

        refined_plans = {}
        for item, survey in surveys.items():
            if survey.power is not None:
                plan = plans[item].refine_with_power(survey.power)
                filter_speakers = {
                    track: self._make_filter_speaker(plan.speakers[track], survey.speech[track])
                    for track in plan.find_overlapping_tracks()
                }
                refined_plans[item] = plan._replace(filter_speakers=filter_speakers)
        return refined_plans

    def _make_filter_speaker(self, name: str, speech: list[Tensor]) -> Speaker:
        """Model a speaker by their `speech` (substep, sample) in this recording, if there is enough of it."""
        substep_count = sum(map(len, speech))
        if name in self.library and substep_count < _MIN_ENROLLED_SUBSTEPS:
            return self.library[name]
        audio = move_to_device(torch.cat(speech), HOST).flatten().numpy() if speech else np.zeros(0, np.float32)
        return Speaker.from_speech(audio, []) if substep_count >= _MIN_GUEST_SUBSTEPS else make_padded_speaker(audio)

    def _enhance_blocks(self, blocks: list[MaskedBlock[Tag]]) -> list[_EnhancedBlock]:
        batch = apply_stored_masks(blocks, self.reader.batcher.device).enhanced
        samples_per_substep = batch.sample_rate * SUBSTEP_SECONDS
        substep_count = math.ceil(batch.original.shape[2] / samples_per_substep)
        padding = round(substep_count * samples_per_substep) - batch.original.shape[2]
        channel_power = F.adaptive_avg_pool1d(F.pad(batch.original.square(), (0, padding)), substep_count).cpu()
        rows = zip(batch.audio * batch.scale, batch.resampled_lengths, channel_power)
        return [_EnhancedBlock(audio[:length], power) for audio, length, power in rows]


class _RecordingSurvey:
    """Collects the channel powers of one recording, and single-speaker speech of the speakers who overlap another."""

    def __init__(self, plan: SeparationPlan) -> None:
        self._substep_count = plan.speech_activity.shape[1]
        self._selections = {track: _select_adaptation_speech(plan, track) for track in plan.find_overlapping_tracks()}
        self.power: NDArray[np.floating] | None = None  # (channel, substep); None until a block is read
        self.speech: defaultdict[int, list[Tensor]] = defaultdict(list)  # by track: each (substep, sample)

    def add_block(self, block: MaskedBlock[Tag], enhanced: _EnhancedBlock) -> None:
        substeps = slice(block.first_substep, block.first_substep + block.block.step_count * SUBSTEPS_PER_STEP)
        if self.power is None:
            self.power = np.zeros((len(enhanced.channel_power), self._substep_count), np.float32)
        power = self.power[:, substeps][:, : enhanced.channel_power.shape[1]]
        power[:] = enhanced.channel_power[:, : power.shape[1]].numpy()

        complete_count = len(enhanced.audio) // SUBSTEP_SAMPLES
        audio = enhanced.audio[: complete_count * SUBSTEP_SAMPLES].view(complete_count, SUBSTEP_SAMPLES)
        for track, selection in self._selections.items():
            indices = np.flatnonzero(selection[substeps][:complete_count] & power[:, :complete_count].any(0))
            if len(indices):
                self.speech[track].append(audio[move_to_device(torch.from_numpy(indices), audio.device)])


def _is_fully_overlapped(item: SeparationInput[Tag]) -> bool:
    """Return whether the recording is better treated as two speakers throughout than as a sequence of turns."""
    prior = item.recording.prior
    named_count = len(prior.named_speakers)
    if item.recording.turns is not None or named_count > 2 or not prior.min_speakers <= 2 <= prior.max_speakers:
        return False
    has_two_speakers = prior.max_speakers == 2 and 2 in (named_count, prior.min_speakers)
    is_short = item.duration_seconds < _MIN_DIARIZATION_SECONDS
    if has_two_speakers and is_short:
        return True
    if prior.closed_set and is_short:
        max_overlap = _MAX_SHORT_OVERLAP
    elif prior.closed_set or has_two_speakers:
        max_overlap = _MAX_CONSTRAINED_OVERLAP
    else:
        max_overlap = _MAX_OVERLAP
    return item.diarization.overlap_fraction > max_overlap


def _select_adaptation_speech(plan: SeparationPlan, track: int) -> NDArray[np.bool_]:
    activity = plan.find_single_speaker_activity(track)
    return activity & (activity.cumsum() <= _MAX_ADAPTATION_SUBSTEPS)
