"""Layers and weight loading that the networks share."""

from pathlib import Path
from typing import TypeVar

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn

from speechmc.inference.products import apply_linear

Network = TypeVar("Network", bound=nn.Module)


class Dense(nn.Linear):
    """`nn.Linear` computed by `apply_linear`, which is faster on large inputs."""

    def forward(self, values: Tensor) -> Tensor:
        """Map `values` (..., input) to (..., output)."""
        return apply_linear(values, self.weight, self.bias)


class TdnnLayer(nn.Module):
    """A residual time-delay layer with layer normalization, of `width` channels, over the ascending frame `offsets`."""

    def __init__(self, width: int, offsets: tuple[int, ...]) -> None:
        super().__init__()
        self.offsets = offsets
        self.norm = nn.LayerNorm(width)
        self.linear = Dense(len(offsets) * width, width)

    def forward(self, hidden: Tensor, frame_mask: Tensor) -> Tensor:
        """Update `hidden` (batch, frame, width). Frames where `frame_mask` (batch, frame, 1) is zero are padding."""
        left_context = -self.offsets[0]
        right_context = self.offsets[-1]
        frame_count = hidden.shape[1]
        padded = F.pad(self.norm(hidden) * frame_mask, (0, 0, left_context, right_context))
        spliced = torch.cat([padded.narrow(1, left_context + offset, frame_count) for offset in self.offsets], 2)
        return hidden + self.linear(spliced).relu_()


def load_network(network_class: type[Network], weights_path: Path, device: torch.device) -> Network:
    """Return a frozen float32 `network_class` in evaluation mode on `device`, from the safetensors `weights_path`."""
    with torch.device("meta"):  # initializing the weights would advance torch's global random state
        network = network_class()
    state_dict = {name: tensor.float().to(device) for name, tensor in load_file(weights_path).items()}
    network.load_state_dict(state_dict, assign=True)
    return network.requires_grad_(False).eval()
