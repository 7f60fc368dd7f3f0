"""One example trial per method, in detail: its traces, its audio and the papers' figures."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import torch
from matplotlib.figure import Figure

from speechmc.batching.blocks import Recording
from speechmc.dsp.lpc import compute_lpc
from speechmc.evaluation.methods import JointMethod, Method
from speechmc.evaluation.trials import MixedBatch, Trial
from speechmc.gibbs.autoregressive.chains import AutoregressiveSampler
from speechmc.inference.mcmc import ChainRun
from speechmc.reporting import paper_figures
from speechmc.reporting.chain_figures import ChainTrace, plot_chains
from speechmc.reporting.traces import TraceWriter
from speechmc.results import Result, Separation


def trace_examples(
    methods: Mapping[str, Method],
    trial: Trial,
    batch: MixedBatch,
    speaker_names: Sequence[str],
    trace_writer: TraceWriter,
) -> Iterator[tuple[str, Figure]]:
    """Run each method on one trial with tracing enabled.

    Args:
        methods: By name. A baseline has no results to trace.
        trial: The example.
        batch: Its audio, as a batch of one.
        speaker_names: The enrolled speakers.
        trace_writer: Receives each method's result.

    Yields:
        The file stem and the figure of each plot to save. They are too large for a TensorBoard card.
    """
    for name, method in methods.items():
        group = f"example: {name}, trial {trial.number}"
        if math.isfinite(trial.condition.snr_db):
            group += f" at {trial.condition.snr_db:g} dB"
        log_draws = partial(_log_draws, trace_writer, group, speaker_names)
        for result in method.predict_batch([trial], batch, log_draws).results:
            trace_writer.log_result(group, result)
            if isinstance(result, Separation):
                plots = _plot_separation(result, trial, batch)
            else:
                plots = _plot_draws(result, method, batch)
            for kind, figure in plots:
                yield f"{kind}_{name}", figure


def _log_draws(
    trace_writer: TraceWriter, group: str, speaker_names: Sequence[str], _: Recording[None], run: ChainRun
) -> None:
    trace_writer.log_unfinished_run(group, run, speaker_names)


def _plot_separation(result: Separation, trial: Trial, batch: MixedBatch) -> Iterator[tuple[str, Figure]]:
    """Plot the tracks against their references, if there are two and the excerpt spans the whole trial."""
    sources = {clip.speaker: source.cpu().numpy() for clip, source in zip(trial.clips, batch.sources[0])}
    excerpt = result.excerpt
    if excerpt and len(sources) == 2 and len(excerpt.noisy) == batch.sources.shape[2]:
        yield "reconstruction", paper_figures.plot_reconstruction(excerpt.noisy, sources, excerpt.tracks)


def _plot_draws(result: Result, method: Method, batch: MixedBatch) -> Iterator[tuple[str, Figure]]:
    """Plot the chains, and an autoregressive sampler's coefficients against the LPC of the clean frame."""
    if not result.draws:
        return
    if result.diagnostics:
        trace = ChainTrace.from_result(result)
        yield "chains", plot_chains(trace, trace.quantities)
    sampler = method.engine.processor.sampler if isinstance(method, JointMethod) else None
    if isinstance(sampler, AutoregressiveSampler):
        frame_index = sampler.frame_audio(batch.audio).max_energy_index[0]
        clean_frame = sampler.frame_audio(batch.sources[:, 0]).frames[0, frame_index]
        coefficients = compute_lpc(clean_frame.cpu().to(torch.float64), sampler.settings.order).numpy()
        yield "ar_coefficients", paper_figures.plot_coefficient_draws(result.draws["ar_coefficients"], coefficients)
