"""Posterior sampling on request: chains on the main block of each recording, run to a stopping rule.

This is separate from the short run that gives the point estimates, so requesting draws changes no audio and no name.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from speechmc.batching.batcher import Batcher, get_block_layout, get_block_size
from speechmc.batching.blocks import Block, Recording
from speechmc.config.samplers import ChainSettings, Collapsed
from speechmc.config.settings import Settings
from speechmc.engine.block_processor import BlockProcessor
from speechmc.inference.mcmc import ChainRun, StoppingRule, run_chains

# The targets where draws are requested and neither a target nor `sweeps` is set.
DEFAULT_TARGET_RHAT = 1.05
DEFAULT_TARGET_ESS = 100.0
_REFERENCE_SWEEPS = 4096  # the draws of so many sweeps take about the memory of the first pass

DrawsCallback = Callable[[Recording[Any], ChainRun], None]


def make_stopping_rule(settings: Settings, *, keep_draws: bool) -> StoppingRule | None:
    """Return the rule for `settings.sampler`, or None if the short run of the point estimates is all that is needed."""
    sampler = settings.sampler
    if not isinstance(sampler, ChainSettings) or "chains" in settings.without:
        return None
    rule = StoppingRule(
        min_sweeps=sampler.sweeps or 0,
        max_sweeps=max(sampler.max_sweeps, sampler.sweeps or 0),
        target_rhat=sampler.target_rhat,
        target_ess=sampler.target_ess,
        burn_in=sampler.burn_in,
        superchain_count=sampler.superchains,
    )
    if rule.has_targets:
        return rule
    exceeds_short_run = isinstance(sampler, Collapsed) and sampler.sweep_count > sampler.short_sweep_count
    if not keep_draws and not exceeds_short_run and sampler.superchains is None:
        return None
    if sampler.sweeps is None:
        return rule._replace(target_rhat=DEFAULT_TARGET_RHAT, target_ess=DEFAULT_TARGET_ESS)
    return rule._replace(max_sweeps=sampler.sweeps, burn_in=sampler.warmup_count)


@dataclass(frozen=True)
class PosteriorSampler:
    """Runs the sampler's kernel on batches of blocks."""

    processor: BlockProcessor
    batcher: Batcher
    rule: StoppingRule
    on_progress: DrawsCallback | None = None  # called with the draws so far, while a run is unfinished

    def sample_blocks(self, blocks: Sequence[Block]) -> list[ChainRun]:
        """Return the run of each of `blocks`. Of a block with several sources, that is the first channel's."""
        batcher = self.batcher.scale_memory(max(1, self.rule.max_sweeps / _REFERENCE_SWEEPS))
        return batcher.map_batches(self._sample_batch, blocks, get_block_size, get_block_layout)

    def _sample_batch(self, blocks: list[Block]) -> list[ChainRun]:
        kernel, randomness = self.processor.build_kernel(blocks)
        on_progress = self.on_progress
        if on_progress is None:
            return run_chains(kernel, randomness, self.rule)
        return run_chains(kernel, randomness, self.rule, lambda index, run: on_progress(blocks[index].recording, run))
