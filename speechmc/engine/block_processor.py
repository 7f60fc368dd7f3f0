"""Inference on one batch of blocks: preprocessing, sampler, refiner and speaker scores."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from speechmc.batching.blocks import Block
from speechmc.batching.preprocessing import PreprocessedBatch, preprocess_windows
from speechmc.batching.transfers import move_to_device
from speechmc.config.settings import Settings
from speechmc.data import REFINER_PATH
from speechmc.dsp import mel, stft
from speechmc.dsp.steps import STEP_SAMPLES, sum_per_step
from speechmc.engine import step_scoring
from speechmc.engine.refinement import RefinedEstimate, refine_posterior
from speechmc.engine.registry import make_accelerator, make_sampler
from speechmc.engine.sampler_output import SamplerOutput, WaveformEstimate, convert_inference
from speechmc.errors import SettingsError
from speechmc.gibbs.protocol import KernelSampler, Request, SamplerState, get_capabilities
from speechmc.inference.acceleration import bind_step
from speechmc.inference.mcmc import MarkovKernel
from speechmc.inference.memory import index_fields, split_into_tiles
from speechmc.inference.streams import RowRandomness
from speechmc.library import Library
from speechmc.networks import embedder
from speechmc.networks.layers import load_network
from speechmc.networks.refiner import Posterior, Refiner
from speechmc.speakers.encoder import encode_steps, load_gallery
from speechmc.speakers.identification import SpeakerIdentifier
from speechmc.speakers.pretrained import open_encoder
from speechmc.speakers.profiles import load_embedder, load_profiles
from speechmc.speakers.scores import ScoreFormat, StepScores

_MIN_FRAMES = 8  # about 0.2 s; a row with fewer nonsilent frames is passed through
_HINT_NATS_PER_SECOND = 2.0  # per unit of embedding cosine, in `Request.hint`
_EMBEDDER_ELEMENTS = 8  # the largest temporary of the speaker network, in elements per (frame, mel)


class BatchOptions(NamedTuple):
    """The outputs that are requested for a batch."""

    enhance: bool = False
    draw_count: int = 0  # posterior draws of the clean waveform
    diarize: bool = False  # whether the scores must suffice to tell speakers apart, even without a library


class BatchOutput(NamedTuple):
    """The output of every stage for one batch, on the device."""

    batch: PreprocessedBatch
    log_prior: Tensor  # (block, speaker + 1)
    usable: Tensor  # (row,): whether the row has enough nonsilent frames
    sampler_output: SamplerOutput
    estimate: RefinedEstimate | WaveformEstimate
    scores: StepScores  # (block, step, column)
    score_format: ScoreFormat


class _Features(NamedTuple):
    nonsilent_mask: Tensor  # (row, STFT frame)
    usable: Tensor  # (row,)
    mel_power: Tensor  # (row, mel frame, mel); empty if no speaker model needs it
    frame_embedding: Tensor  # (row, mel frame / stride, dimension); zero in that case


class BlockProcessor:
    """Holds the models on one device. The result of a batch does not depend on earlier batches."""

    def __init__(self, library: Library, settings: Settings, device: torch.device) -> None:
        self.device = device
        self.settings = settings
        self.sampler = make_sampler(settings, library, device)
        self.accelerator = make_accelerator(settings, settings.sampler, device)
        self.capabilities = get_capabilities(self.sampler)
        self._refiner = library.get_cached("refiner", device, lambda: load_network(Refiner, REFINER_PATH, device))
        profiles = None
        if library and self.capabilities.provides_posterior:
            profiles = library.get_cached("profiles", device, lambda: load_profiles(library, device))
        encoder = open_encoder(settings.encoder, library, device)
        gallery = None
        if encoder:
            gallery = library.get_cached("gallery", (encoder, device), lambda: load_gallery(encoder, library, device))
        self._encoder = encoder
        self.identifier = SpeakerIdentifier(profiles, gallery, frozenset(settings.without))

    def process_batch(
        self, blocks: Sequence[Block], options: BatchOptions, states: SamplerState | None = None
    ) -> BatchOutput:
        """Run `blocks` through every stage.

        Each row has its own random stream, so the result of a block does not depend on the other blocks.

        Args:
            blocks: Blocks with one sample rate, channel count and source device.
            options: The outputs to compute.
            states: In a stream, the sampler's previous state, with each tensor as (block, channel, ...).
        """
        batch = preprocess_windows([block.window for block in blocks], self.device, bucket_length=True)
        return self.run_models(batch, self._collate_log_priors(blocks), options, states)

    def run_models(
        self, batch: PreprocessedBatch, log_prior: Tensor, options: BatchOptions, states: SamplerState | None = None
    ) -> BatchOutput:
        """The part of `process_batch` that runs on the device, given `log_prior` (block, speaker + 1)."""
        features = self._extract_features(batch.audio, options)
        request = Request(
            audio=batch.audio,
            log_prior=log_prior[batch.block_index],
            enhance=options.enhance,
            samples=options.draw_count,
            state=None if states is None else tuple(batch.gather_rows(state) for state in states),
            hint=self._compute_hint(features),
        )
        inference = self.sampler.infer(request, RowRandomness(self.settings.seed, batch.stream_keys))
        sampler_output = convert_inference(inference, self.capabilities)
        estimate = self._refine_estimate(sampler_output, options)
        row_scores = self._score_steps(batch, features, sampler_output.log_likelihood, estimate)
        scores = step_scoring.merge_channel_scores(row_scores, batch)
        raw_scale = estimate.score_scale if isinstance(estimate, WaveformEstimate) else None
        score_format = ScoreFormat(scores.column_counts, raw_scale)
        return BatchOutput(batch, log_prior, features.usable, sampler_output, estimate, scores, score_format)

    def build_kernel(self, blocks: Sequence[Block]) -> tuple[MarkovKernel[Any, Any], RowRandomness]:
        """Return the sampler's kernel for the row of each block's first channel, and the random streams of those."""
        if not isinstance(self.sampler, KernelSampler):
            raise SettingsError("this sampler has no Markov kernel; use sampler=collapsed, sampler=ar or sampler=paper")
        batch = preprocess_windows([block.window for block in blocks], self.device, bucket_length=True)
        first_rows = batch.row_index[:, 0]
        audio = batch.audio[first_rows]
        hint = self._compute_hint(self._extract_features(audio, BatchOptions()))
        request = Request(audio, self._collate_log_priors(blocks), enhance=False, hint=hint)
        return self.sampler.build_kernel(request), RowRandomness(self.settings.seed, batch.stream_keys[first_rows])

    def _collate_log_priors(self, blocks: Sequence[Block]) -> Tensor:
        log_prior = torch.from_numpy(np.array([block.recording.prior.log_prior for block in blocks]))
        return move_to_device(log_prior, self.device)

    def _extract_features(self, audio: Tensor, options: BatchOptions) -> _Features:
        nonsilent_mask = stft.find_nonsilent_frames(audio)
        usable = nonsilent_mask.sum(1) >= _MIN_FRAMES
        if self.identifier.profiles is None and not options.diarize:
            no_embedding = audio.new_zeros(len(audio), 1, embedder.EMBEDDING_SIZE)
            return _Features(nonsilent_mask, usable, audio[:, :0], no_embedding)
        mel_power = mel.compute_mel_power(audio)
        network = bind_step(load_embedder(self.device), call_count=1)
        tiles = split_into_tiles(len(audio), _EMBEDDER_ELEMENTS * mel_power[0].numel(), self.device)
        frame_embedding = torch.cat([network(mel_power[tile]) for tile in tiles])
        return _Features(nonsilent_mask, usable, mel_power, frame_embedding)

    def _compute_hint(self, features: _Features) -> Tensor | None:
        profiles = self.identifier.profiles
        if profiles is None or "embedder" in self.settings.without:
            return None
        enrolled_embeddings = profiles.embedding[: len(profiles.seconds)]  # the cohort follows them
        cosine = F.normalize(features.frame_embedding.sum(1)) @ enrolled_embeddings.T
        frame_count = features.nonsilent_mask.sum(1, keepdim=True)
        return cosine * frame_count * (_HINT_NATS_PER_SECOND * stft.HOP / stft.RATE)

    def _refine_estimate(self, output: SamplerOutput, options: BatchOptions) -> RefinedEstimate | WaveformEstimate:
        if isinstance(output.estimate, WaveformEstimate):
            return output.estimate
        keep_mask = "refiner" in self.settings.without
        refine = bind_step(_run_refiner, self._refiner, options.enhance, keep_mask, call_count=1)
        return refine(output.estimate)._replace(posterior=output.estimate)

    def _score_steps(
        self,
        batch: PreprocessedBatch,
        features: _Features,
        log_likelihood: Tensor,
        estimate: RefinedEstimate | WaveformEstimate,
    ) -> StepScores:
        step_count = -(-batch.audio.shape[1] // STEP_SAMPLES)
        no_columns = batch.audio.new_zeros(len(batch.audio), step_count, 0)

        gmm_scores = no_columns
        if isinstance(estimate, WaveformEstimate):
            valid_frames = features.nonsilent_mask & features.usable[:, None]
            acoustic = step_scoring.score_waveform_estimate(estimate, log_likelihood, valid_frames, step_count)
        else:
            acoustic = step_scoring.score_refined_estimate(estimate, log_likelihood, features.usable)
            if self.identifier.profiles is not None:
                gmm_scores = step_scoring.compute_gmm_scores(estimate, features.mel_power, self.identifier.profiles)

        embedding = sum_per_step(features.frame_embedding, embedder.STRIDE * mel.HOP)
        encoder_embedding = no_columns
        if self._encoder and self.identifier.gallery:
            lengths = batch.get_row_lengths()
            encoder_embedding = encode_steps(self._encoder, self.identifier.gallery, batch.audio, lengths, step_count)
        return step_scoring.assemble_step_scores(acoustic, gmm_scores, embedding, encoder_embedding, step_count)


def _run_refiner(refiner: Refiner, enhance: bool, keep_mask: bool, posterior: Posterior) -> RefinedEstimate:
    """`refine_posterior` as a step. The result has an empty `posterior`, which a replay would otherwise copy."""
    estimate = refine_posterior(refiner, posterior, enhance=enhance, keep_mask=keep_mask)
    return estimate._replace(posterior=index_fields(posterior, slice(0)))
