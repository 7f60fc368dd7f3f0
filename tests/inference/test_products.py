"""The matrix products that use a GPU's tensor cores."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from speechmc.inference.products import add_table_product, apply_linear
from speechmc.inference.randomness import Randomness
from tests.simulated_gpu import DEVICE, SimulatedGpu


@pytest.fixture
def operands():
    """A bias and two positive factors."""
    randomness = Randomness(0)
    return randomness.normal(2, 1, 16), randomness.uniform(2, 300, 96), randomness.uniform(2, 96, 16)


@pytest.mark.parametrize(("capability", "expected_dtypes"), [(7, []), (8, [(torch.bfloat16, torch.float32)])])
def test_table_product_is_rounded_only_with_tensor_cores(monkeypatch, operands, capability, expected_dtypes):
    dtypes = []

    def multiply_matrices(left, right, out_dtype):
        dtypes.append((left.dtype, out_dtype))
        return left.to(out_dtype) @ right.to(out_dtype)

    gpu = SimulatedGpu(monkeypatch)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(major=capability))
    monkeypatch.setattr(torch, "bmm", multiply_matrices)
    with gpu:
        actual = add_table_product(*(operand.to(DEVICE) for operand in operands)).cpu()
    assert dtypes == expected_dtypes
    torch.testing.assert_close(actual, torch.baddbmm(*operands), rtol=2**-7, atol=0)


@pytest.mark.cuda
def test_products_on_cuda_match_float32(operands):
    bias, left, right = operands
    table = add_table_product(bias.cuda(), left.cuda(), right.cuda())
    torch.testing.assert_close(table.cpu(), torch.baddbmm(*operands), rtol=2**-7, atol=0)
    product = apply_linear(left.cuda(), right[0].T.cuda(), bias[0, 0].cuda())
    torch.testing.assert_close(product.cpu(), F.linear(left, right[0].T, bias[0, 0]), rtol=2**-8, atol=0)
