"""A baseline for `task=separate`: a checkpoint of `torchaudio.models.ConvTasNet`. It needs the extra `torchaudio`.

docs/extending.md has the command.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torchaudio.functional import resample
from torchaudio.models import ConvTasNet


class ConvTasNetBaseline(nn.Module):
    """Adapts a trained Conv-TasNet to the shapes and the sample rate of a sweep.

    Args:
        checkpoint: A file written by `torch.save(model.state_dict(), checkpoint)`.
        model_rate: The sample rate of the model's training data, in Hz.
        architecture: The arguments that `ConvTasNet` was built with, where they differ from its defaults.
    """

    def __init__(self, checkpoint: str, model_rate: int, **architecture: Any) -> None:
        super().__init__()
        self.model_rate = model_rate
        self.model = ConvTasNet(**architecture)
        # With `weights_only`, a checkpoint cannot execute code.
        self.model.load_state_dict(torch.load(checkpoint, map_location="cpu", weights_only=True))

    def forward(self, mixture: Tensor, sample_rate: int) -> Tensor:
        """Separate `mixture` (batch, sample) at `sample_rate` into sources (batch, source, sample)."""
        model_input = resample(mixture, sample_rate, self.model_rate)[:, None]  # (batch, 1, sample)
        sources = resample(self.model(model_input), self.model_rate, sample_rate)
        return sources[..., : mixture.shape[1]]
