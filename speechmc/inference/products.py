"""Large matrix products, by the operator that suits each device."""

import torch
import torch.nn.functional as F
from torch import Tensor

_MIN_CONVOLUTION_ROWS = 256  # with fewer rows, reordering the weights costs more than the convolution saves
_MIN_BFLOAT16_CAPABILITY = 8  # Ampere


def apply_linear(values: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `F.linear` as a 1x1 convolution, for results that tolerate TF32's relative error of 1e-3.

    On a CPU that selects oneDNN, which on AMD processors is twice as fast as MKL. On CUDA it selects cuDNN, which by
    torch's default uses the tensor cores; a matrix product would need a process-wide setting for that.

    Args:
        values: (..., input).
        weight: (output, input).
        bias: (output,).
    """
    if values.numel() < _MIN_CONVOLUTION_ROWS * values.shape[-1]:
        return F.linear(values, weight, bias)
    image = values.reshape(1, -1, 1, values.shape[-1]).permute(0, 3, 1, 2)
    dilation = 2 if values.is_cpu else 1  # it only selects the backend
    product = F.conv2d(image, weight[..., None, None], bias, dilation=dilation)
    return product.permute(0, 2, 3, 1).reshape(*values.shape[:-1], len(weight))


def add_table_product(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Compute `torch.baddbmm` for a table that serves only as a proposal, and so tolerates rounded factors.

    On a GPU with bfloat16 tensor cores, float32 factors are rounded to bfloat16. The sums stay in float32.

    Args:
        bias: Broadcasts to (batch, row, column).
        left: (batch, row, term).
        right: (batch, term, column).
    """
    is_float32_on_cuda = left.is_cuda and left.dtype == torch.float32
    if is_float32_on_cuda and torch.cuda.get_device_properties(left.device).major >= _MIN_BFLOAT16_CAPABILITY:
        return torch.bmm(left.bfloat16(), right.bfloat16(), torch.float32).add_(bias)
    return torch.baddbmm(bias, left, right)
