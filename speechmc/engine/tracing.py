"""Convergence diagnostics of a batch, and the draws and waveforms of each of its blocks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from speechmc.batching.blocks import Block
from speechmc.engine.block_processor import BatchOutput
from speechmc.engine.refinement import RefinedEstimate
from speechmc.engine.sampler_output import SamplerOutput
from speechmc.engine.synthesis import compute_posterior_std, synthesize_speech
from speechmc.inference.diagnostics import compute_rhat_and_ess
from speechmc.results import Excerpt


class BlockTrace(NamedTuple):
    """The draws and waveforms of a block's first channel."""

    draws: dict[str, Tensor]  # each (chain, draw, ...); on the device, since a kernel's draws usually replace them
    excerpt: Excerpt

    def copy_draws_to_host(self) -> dict[str, NDArray[Any]]:
        """Return `draws` as arrays that share no memory with their batch."""
        return {name: values.cpu().numpy().copy() for name, values in self.draws.items()}


def compute_diagnostics(output: SamplerOutput) -> Tensor:
    """Return (row, 2 * quantity): the R-hat of each monitored quantity, then the effective sample size of each."""
    if not output.monitored:
        return output.log_likelihood.new_zeros(len(output.log_likelihood), 0)
    statistics: dict[str, Tensor] = {}
    for dtype in {output.draws[name].dtype for name in output.monitored}:  # discrete quantities are treated apart
        names = [name for name in output.monitored if output.draws[name].dtype == dtype]
        rhat, ess = compute_rhat_and_ess(torch.stack([output.draws[name] for name in names], 1))
        statistics.update(zip(names, torch.stack([rhat, ess], 1).float().unbind(2)))
    return torch.stack([statistics[name] for name in output.monitored], 2).flatten(1)


def extract_traces(blocks: Sequence[Block], output: BatchOutput, *, enhance: bool) -> list[BlockTrace]:
    """Return the draws of each of `blocks`, and its 16 kHz waveforms on the host; with `enhance`, the enhanced too."""
    batch = output.batch
    first_rows = batch.row_index[:, 0]

    def copy_waveforms(waveforms: Tensor) -> list[NDArray[Any]]:
        rescaled = (waveforms * batch.scale)[first_rows].cpu().numpy()
        return [waveform[:length].copy() for waveform, length in zip(rescaled, batch.resampled_lengths)]

    noisy = copy_waveforms(batch.audio)
    enhanced = copy_waveforms(synthesize_speech(output)) if enhance else None
    has_std = enhance and isinstance(output.estimate, RefinedEstimate)
    posterior_std = copy_waveforms(compute_posterior_std(output)) if has_std else None
    draws = {name: values[first_rows] for name, values in output.sampler_output.draws.items()}

    traces = []
    for index, block in enumerate(blocks):
        excerpt = Excerpt(
            start=block.window.start / block.window.sample_rate,
            noisy=noisy[index],
            tracks={"enhanced": enhanced[index]} if enhanced else {},
            posterior_std=posterior_std[index] if posterior_std else None,
        )
        traces.append(BlockTrace({name: values[index] for name, values in draws.items()}, excerpt))
    return traces
