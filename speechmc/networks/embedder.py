"""The speaker embedder: maps mel spectra of noisy speech to frame-level vectors whose sum is a speaker embedding."""

import torch
from torch import Tensor, nn

from speechmc.dsp.mel import MEL_COUNT
from speechmc.networks.layers import Dense, TdnnLayer

EMBEDDING_SIZE = 128
STRIDE = 4  # mel frames per output vector
_WIDTH = 192
_POWER_FLOOR = 3e-4  # relative to the mean power; lower levels depend on the recording conditions, not on the speaker


class Embedder(nn.Module):
    """A convolutional front end, two time-delay layers and a projection head.

    The attribute names are the keys of embedder.safetensors, whose hash identifies the models in a library.
    Renaming one would invalidate those models.
    """

    def __init__(self) -> None:
        super().__init__()
        self.planes = nn.ModuleList(  # the front end
            [
                nn.Conv2d(1, 16, kernel_size=5, stride=2, padding=2),
                nn.Conv2d(16, 32, kernel_size=3, stride=2, padding=1),
                nn.Conv2d(32, 32, kernel_size=3, padding=1),
            ]
        )
        self.gather = Dense(32 * MEL_COUNT // STRIDE, _WIDTH)  # projects the front end's channels and bands
        self.layers = nn.ModuleList(TdnnLayer(_WIDTH, (-dilation, 0, dilation)) for dilation in (1, 2))
        self.head = nn.Sequential(
            nn.LayerNorm(_WIDTH), Dense(_WIDTH, 2 * _WIDTH), nn.ReLU(), Dense(2 * _WIDTH, EMBEDDING_SIZE)
        )

    def forward(self, power: Tensor) -> Tensor:
        """Return vectors (batch, frame / STRIDE, EMBEDDING_SIZE), which are zero in padding.

        Args:
            power: (batch, frame, mel): the mel power of audio with unit mean power; zero in padding.
        """
        frame_mask = (power.amax(2, keepdim=True) > 0).to(power.dtype)
        output_mask = frame_mask[:, ::STRIDE]
        first_conv, second_conv, residual_conv = self.planes

        hidden = ((power / _POWER_FLOOR).log1p() / 4 - 1.5).mul_(frame_mask)
        hidden = hidden[:, None].contiguous(memory_format=torch.channels_last)  # (batch, channel, frame, mel)
        hidden = first_conv(hidden).relu_() * frame_mask[:, None, ::2]
        hidden = second_conv(hidden).relu_() * output_mask[:, None]
        hidden = hidden + residual_conv(hidden).relu_()

        hidden = self.gather(hidden.permute(0, 2, 3, 1).flatten(2))  # (batch, frame / STRIDE, width)
        for layer in self.layers:
            hidden = layer(hidden, output_mask)
        return self.head(hidden) * output_mask
