"""A resumable training loop that logs its losses to TensorBoard."""

import argparse
import time
from collections.abc import Callable
from pathlib import Path
from typing import overload

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter

from speechmc.files import write_atomically

_CHECKPOINT_INTERVAL_SECONDS = 60
_LOG_INTERVAL_STEPS = 100
_WARMUP_STEPS = 100
_MAX_GRADIENT_NORM = 5.0
_MIN_MUON_DIMENSION = 8  # matrices with fewer rows or columns use AdamW
_MOMENTUM = 0.95
_WEIGHT_DECAY = 0.03
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Jordan's coefficients
_NEWTON_SCHULZ_STEPS = 5


def add_training_options(parser: argparse.ArgumentParser, run_name: str, weights_path: Path, step_count: int) -> None:
    """Add the options that `train_network` reads. The last three arguments give the defaults."""
    parser.add_argument("--steps", type=int, default=step_count)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--bfloat16", action="store_true", help="faster on processors that support it")
    parser.add_argument(
        "--run", type=Path, default=Path("runs") / run_name, help="checkpoint directory; repeat the command to resume"
    )
    parser.add_argument("--weights", type=Path, default=weights_path, help="output path of the weights")


class Muon(torch.optim.Optimizer):
    """Momentum with orthogonalized matrix updates. torch's implementation uses bfloat16, which is slow on a CPU."""

    def __init__(self, matrices: list[nn.Parameter]) -> None:
        super().__init__(matrices, {"lr": 0.0})

    @overload
    def step(self, closure: None = None) -> None: ...
    @overload
    def step(self, closure: Callable[[], float]) -> float: ...
    def step(self, closure: Callable[[], float] | None = None) -> float | None:
        """Update every matrix, and return the loss from `closure` if there is one."""
        loss = closure() if closure else None
        self._update_weights()
        return loss

    @torch.no_grad()
    def _update_weights(self) -> None:
        learning_rate = self.param_groups[0]["lr"]
        for weight in self.param_groups[0]["params"]:
            momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
            momentum.lerp_(weight.grad, 1 - _MOMENTUM)
            update = _orthogonalize_matrix(weight.grad.lerp(momentum, _MOMENTUM).flatten(1))
            scale = 0.2 * max(update.shape) ** 0.5  # the norm of an AdamW step, so that both use one learning rate
            weight.mul_(1 - learning_rate * _WEIGHT_DECAY)
            weight.sub_(update.view(weight.shape), alpha=learning_rate * scale)


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move the singular values of `matrix` towards one by Newton-Schulz iteration."""
    linear, cubic, quintic = _NEWTON_SCHULZ_COEFFICIENTS
    transpose = matrix.shape[0] > matrix.shape[1]
    result = (matrix.T if transpose else matrix) / (matrix.norm() + 1e-12)
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = result @ result.T
        result = linear * result + (cubic * gram + quintic * gram @ gram) @ result
    return result.T if transpose else result


def train_network(
    network: nn.Module,
    compute_losses: Callable[[np.random.Generator], dict[str, Tensor]],
    arguments: argparse.Namespace,
    learning_rate: float,
    exported_module: nn.Module | None = None,
) -> None:
    """Minimize the sum of the losses, resuming from the checkpoint in `arguments.run` if there is one.

    Args:
        network: All the trained parameters.
        compute_losses: Draws a batch from a generator that the step seeds, and returns scalar losses by name.
        arguments: The options of `add_training_options`.
        learning_rate: The peak of the schedule.
        exported_module: The part of `network` that is written to `arguments.weights`. By default, all of it.
    """
    torch.set_flush_denormal(True)
    if exported_module is None:
        exported_module = network
    optimizers = _make_optimizers(network, exported_module)
    components: list[nn.Module | torch.optim.Optimizer] = [network, *optimizers]
    checkpoint_path = arguments.run / "checkpoint.pt"
    completed_steps = 0
    if checkpoint_path.exists():
        completed_steps, *states = torch.load(checkpoint_path, arguments.device, weights_only=True)
        for component, state in zip(components, states):
            component.load_state_dict(state)

    checkpoint_time = time.monotonic()
    loss_history = []
    with SummaryWriter(str(arguments.run)) as writer:
        for step in range(completed_steps + 1, arguments.steps + 1):
            losses = compute_losses(np.random.default_rng(step))
            loss_values = torch.stack(list(losses.values()))
            network.zero_grad()
            loss_values.sum().backward()
            nn.utils.clip_grad_norm_(network.parameters(), _MAX_GRADIENT_NORM)
            for optimizer in optimizers:
                optimizer.param_groups[0]["lr"] = learning_rate * _compute_schedule_factor(step, arguments.steps)
                optimizer.step()
            loss_history.append(loss_values.detach())
            if step % _LOG_INTERVAL_STEPS == 0:
                _log_losses(writer, dict(zip(losses, torch.stack(loss_history).mean(0).tolist())), step)
                loss_history.clear()
            if time.monotonic() > checkpoint_time + _CHECKPOINT_INTERVAL_SECONDS or step == arguments.steps:
                with write_atomically(checkpoint_path) as temporary_path:
                    torch.save([step, *(component.state_dict() for component in components)], temporary_path)
                _export_weights(exported_module, arguments.weights)
                checkpoint_time = time.monotonic()


def _make_optimizers(network: nn.Module, exported_module: nn.Module) -> list[torch.optim.Optimizer]:
    """Return Muon for the matrices of `exported_module`, and AdamW for the other parameters of `network`."""
    matrices = [
        parameter
        for parameter in exported_module.parameters()
        if parameter.ndim > 1 and min(parameter.flatten(1).shape) >= _MIN_MUON_DIMENSION
    ]
    matrix_ids = {id(matrix) for matrix in matrices}
    other_parameters = [parameter for parameter in network.parameters() if id(parameter) not in matrix_ids]
    return [Muon(matrices), torch.optim.AdamW(other_parameters, betas=(0.9, 0.99), weight_decay=0)]


def _compute_schedule_factor(step: int, step_count: int) -> float:
    """Linear warm-up, one until a third of `step_count`, then linear decay to zero."""
    return min(1, step / _WARMUP_STEPS, 1.5 * (1 - step / step_count))


def _log_losses(writer: SummaryWriter, mean_losses: dict[str, float], step: int) -> None:
    print(step, *(f"{name} {value:.3f}" for name, value in mean_losses.items()), sep="  ", flush=True)
    for name, value in mean_losses.items():
        writer.add_scalar(f"loss/{name}", value, step)


def _export_weights(module: nn.Module, path: Path) -> None:
    weights = {name: tensor.half().contiguous() for name, tensor in module.state_dict().items()}
    with write_atomically(path) as temporary_path:
        save_file(weights, temporary_path)
