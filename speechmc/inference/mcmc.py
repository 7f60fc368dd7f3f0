"""The contract of a batched Markov kernel, and a driver that runs one until its chains have converged."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, Protocol, Self, TypeVar

import torch
from torch import Tensor

from speechmc.inference.acceleration import bind_step, get_padded_size
from speechmc.inference.diagnostics import MIN_DRAWS, diagnose_quantity
from speechmc.inference.memory import index_fields, map_fields
from speechmc.inference.randomness import Randomness

State = TypeVar("State", bound=tuple[Any, ...])
Info = TypeVar("Info")

_FIRST_CHECK_SWEEPS = 64  # a split R-hat of fewer draws often passes by chance
_GROWTH_FACTOR = 1.5  # of the run between checks, which bounds both the overshoot and the cost of checking
_WARMUP_FRACTION = 0.2  # of a run whose `burn_in` is not set, so that it outgrows any initial transient


class MarkovKernel(Protocol[State, Info]):
    """A Markov kernel for a batch of independent targets, with several chains each, in the form of BlackJAX.

    A state is a named tuple of tensors (batch, chain, ...), which may be nested. No method modifies its arguments.
    If the kernel is a named tuple too, `run_chains` passes its `step` and `extract_draws` to `bind_step`.
    """

    @property
    def monitored(self) -> tuple[str, ...]:
        """The keys of `extract_draws` that are checked for convergence."""

    def init(self, randomness: Randomness) -> State:
        """Return an overdispersed initial state."""

    def step(self, randomness: Randomness, state: State) -> tuple[State, Info]:
        """Run one sweep, which updates every sampled quantity. Returns the new state and the sweep's statistics."""

    def log_density(self, state: State) -> Tensor:
        """Return the log target density (batch, chain), up to a constant."""

    def extract_draws(self, state: State, info: Info) -> dict[str, Tensor]:
        """Return the named quantities (batch, chain, ...) to record for the result of one `step`."""

    def select_rows(self, indices: Tensor) -> Self:
        """Return the kernel of the targets `indices` (row,) of this batch."""


class StoppingRule(NamedTuple):
    """When the chains of one target stop. Counts of sweeps are per chain, and exclude the warm-up."""

    min_sweeps: int
    max_sweeps: int
    target_rhat: float | None = None
    target_ess: float | None = None
    burn_in: int | None = None  # None discards the first fifth of the run, however long it becomes
    superchain_count: int | None = None  # if set, chains start in this many groups, and R-hat is the nested one

    @property
    def has_targets(self) -> bool:
        return self.target_rhat is not None or self.target_ess is not None


class ChainRun(NamedTuple):
    """The draws of one target, on the host."""

    draws: dict[str, Tensor]  # each (chain, draw, ...)
    warmup_draws: dict[str, Tensor]  # each (chain, warm-up sweep, ...)
    diagnostics: dict[str, tuple[float, float]]  # the largest R-hat and the smallest ESS of each monitored quantity
    converged: bool | None  # whether the targets are met; None if there are none


ProgressCallback = Callable[[int, ChainRun], None]


def run_chains(
    kernel: MarkovKernel[State, Info],
    randomness: Randomness,
    rule: StoppingRule,
    on_progress: ProgressCallback | None = None,
) -> list[ChainRun]:
    """Run `kernel` until every target of its batch satisfies `rule`, and return the run of each.

    A target leaves the batch when it is finished. All targets are checked after the same numbers of sweeps, so with a
    `RowRandomness` the run of one does not depend on the others.

    Args:
        kernel: The kernel of a batch of targets.
        randomness: The source of every random number.
        rule: The stopping rule.
        on_progress: Called after each check with the index of each unfinished target, and its run so far. The
            diagnostics of such a run may lack the vector quantities.
    """
    state = _start_superchains(kernel.init(randomness), rule.superchain_count)
    history: dict[str, Tensor] = {}  # each (active target, chain, sweep, ...)
    active_targets: list[int] = []
    runs: dict[int, ChainRun] = {}
    sweep_count = 0
    checkpoints = _list_checkpoints(rule)
    progress_points = _list_progress_points(rule, checkpoints[0]) if on_progress else []
    for draw_count in progress_points + checkpoints:
        warmup_count = _count_warmup_sweeps(rule, draw_count)
        state, new_draws = _run_sweeps(kernel, randomness, state, warmup_count + draw_count - sweep_count)
        if active_targets:  # the state may have further rows, which pad the batch
            new_draws = {name: values[: len(active_targets)] for name, values in new_draws.items()}
        history = {name: torch.cat([history[name], new_draws[name]], 2) for name in history} or new_draws
        sweep_count = warmup_count + draw_count

        is_last = draw_count == rule.max_sweeps
        draws = {name: history[name][:, :, warmup_count:] for name in kernel.monitored}
        diagnostics = _diagnose_draws(draws, rule, is_last=is_last)
        active_targets = active_targets or list(range(len(diagnostics)))
        converged = [_meets_targets(row, rule) if rule.has_targets else None for row in diagnostics]
        may_stop = draw_count in checkpoints
        unfinished_rows = [] if is_last else [row for row, is_met in enumerate(converged) if not (is_met and may_stop)]

        reported_rows = [row for row in range(len(diagnostics)) if on_progress or row not in unfinished_rows]
        for row, row_history in zip(reported_rows, _copy_rows_to_host(history, reported_rows)):
            run = ChainRun(
                draws={name: values[:, warmup_count:] for name, values in row_history.items()},
                warmup_draws={name: values[:, :warmup_count] for name, values in row_history.items()},
                diagnostics=diagnostics[row],
                converged=converged[row],
            )
            if on_progress and row in unfinished_rows:
                on_progress(active_targets[row], run)
            else:
                runs[active_targets[row]] = run
        if not unfinished_rows:
            break
        if len(unfinished_rows) < len(active_targets):
            indices = torch.tensor(unfinished_rows, device=randomness.device)
            padded_indices = pad_indices(indices)
            kernel = kernel.select_rows(padded_indices)
            randomness = randomness.select_rows(padded_indices)
            state = index_fields(state, padded_indices)
            history = {name: values[indices] for name, values in history.items()}
            active_targets = [active_targets[row] for row in unfinished_rows]
    return [runs[index] for index in range(len(runs))]


def pad_indices(indices: Tensor) -> Tensor:
    """Repeat the last of `indices` (row,) up to `get_padded_size`, so that accelerated steps see few batch sizes."""
    return torch.cat([indices, indices[-1:].expand(get_padded_size(len(indices)) - len(indices))])


def run_recorded_step(
    kernel: MarkovKernel[State, Info], state: State, randomness: Randomness
) -> tuple[State, dict[str, Tensor]]:
    """Return the state after one `kernel.step`, and its draws."""
    state, info = kernel.step(randomness, state)
    return state, kernel.extract_draws(state, info)


def _list_checkpoints(rule: StoppingRule) -> list[int]:
    """Return the numbers of draws per chain after which the targets are checked. The last is `rule.max_sweeps`."""
    first_check = MIN_DRAWS if rule.superchain_count else _FIRST_CHECK_SWEEPS
    checkpoints = [min(max(rule.min_sweeps, first_check), rule.max_sweeps)]
    while checkpoints[-1] < rule.max_sweeps:
        checkpoints.append(min(math.ceil(checkpoints[-1] * _GROWTH_FACTOR), rule.max_sweeps))
    return checkpoints


def _list_progress_points(rule: StoppingRule, first_checkpoint: int) -> list[int]:
    """Return the numbers of draws below `first_checkpoint` at which progress is reported, and no target stops."""
    unbounded_rule = rule._replace(min_sweeps=0, max_sweeps=first_checkpoint)
    return _list_checkpoints(unbounded_rule)[:-1]


def _count_warmup_sweeps(rule: StoppingRule, draw_count: int) -> int:
    if rule.burn_in is not None:
        return rule.burn_in
    return math.ceil(draw_count * _WARMUP_FRACTION / (1 - _WARMUP_FRACTION))


def _start_superchains(state: State, superchain_count: int | None) -> State:
    """Give the consecutive chains of each superchain the initial state of its first one, as nested R-hat requires."""
    if superchain_count is None:
        return state

    def share_state(field: Tensor) -> Tensor:
        group_size = field.shape[1] // superchain_count
        return field[:, ::group_size].repeat_interleave(group_size, 1)

    return map_fields(share_state, state)


def _run_sweeps(
    kernel: MarkovKernel[State, Info], randomness: Randomness, state: State, sweep_count: int
) -> tuple[State, dict[str, Tensor]]:
    """Return the state after `sweep_count` sweeps, and their draws (batch, chain, sweep, ...)."""
    step: Callable[..., tuple[State, dict[str, Tensor]]] = partial(run_recorded_step, kernel)
    if isinstance(kernel, tuple):
        step = bind_step(run_recorded_step, kernel, call_count=sweep_count)
    draws = []
    for _ in range(sweep_count):
        state, sweep_draws = step(state, randomness)
        draws.append(sweep_draws)
    return state, {name: torch.stack([sweep[name] for sweep in draws], 2) for name in draws[0]}


def _diagnose_draws(
    draws: Mapping[str, Tensor], rule: StoppingRule, *, is_last: bool
) -> list[dict[str, tuple[float, float]]]:
    """Return the R-hat and ESS of each quantity in `draws` (target, chain, draw, ...), for each target.

    Diagnosing a long vector costs more than sampling it. So the quantities are taken by ascending size, and before
    the last check a target is diagnosed only until one of them fails.
    """
    target_count = len(next(iter(draws.values())))
    diagnostics: list[dict[str, tuple[float, float]]] = [{} for _ in range(target_count)]
    rows = list(range(target_count))
    for name in sorted(draws, key=lambda name: draws[name].numel()):
        if draws[name].ndim > 3 and not is_last:
            rows = [row for row in rows if _meets_targets(diagnostics[row], rule)]
        if not rows:
            break
        for row, (rhat, ess) in zip(rows, diagnose_quantity(draws[name][rows], rule.superchain_count).tolist()):
            diagnostics[row][name] = (rhat, ess)
    return diagnostics


def _copy_rows_to_host(history: Mapping[str, Tensor], rows: list[int]) -> list[dict[str, Tensor]]:
    if not rows:
        return []
    host_history = {name: values[rows].cpu() for name, values in history.items()}
    return [{name: values[index].clone() for name, values in host_history.items()} for index in range(len(rows))]


def _meets_targets(diagnostics: Mapping[str, tuple[float, float]], rule: StoppingRule) -> bool:
    max_rhat = math.inf if rule.target_rhat is None else rule.target_rhat
    min_ess = rule.target_ess or 0.0
    return all(rhat <= max_rhat and ess >= min_ess for rhat, ess in diagnostics.values())
