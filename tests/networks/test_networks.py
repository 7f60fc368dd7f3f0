"""Structural properties of the bundled networks: look-ahead, and invariance to padding, scale and speaker order."""

import math

import pytest
import torch
import torch.nn.functional as F

from speechmc.data import ASSIGNER_PATH, EMBEDDER_PATH, REFINER_PATH
from speechmc.dsp.bands import BAND_COUNT
from speechmc.dsp.mel import MEL_COUNT
from speechmc.networks.assigner import FEATURE_COUNT, Assigner
from speechmc.networks.embedder import STRIDE, Embedder
from speechmc.networks.layers import load_network
from speechmc.networks.refiner import LOOK_AHEAD, Refiner
from speechmc.particles.adapted.assignment import apply_assigner
from speechmc.particles.spectra import get_separation_filterbank

CPU = torch.device("cpu")


def sample_uniform(*shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(0))


def make_assigner_inputs(frame_count):
    """Return the masks, the power, the features and the frame mask."""
    band_count = len(get_separation_filterbank(CPU).centre_frequencies)
    masks = sample_uniform(1, 2, frame_count, band_count) / 2
    power = sample_uniform(1, frame_count, band_count)
    features = sample_uniform(1, 2, frame_count, FEATURE_COUNT)
    return masks, power, features, torch.ones(1, frame_count)


def test_refiner_weights_are_under_two_megabytes():
    assert REFINER_PATH.stat().st_size < 2e6


def test_refiner_look_ahead_is_within_declared_bound():
    refiner = load_network(Refiner, REFINER_PATH, CPU)
    features = sample_uniform(1, 120, 1 + BAND_COUNT, 4)
    first_perturbed_frame = 80
    perturbed = features.clone()
    perturbed[:, first_perturbed_frame:] *= 3
    is_affected = (refiner(features).mask - refiner(perturbed).mask).abs().amax((0, 2)) > 0
    assert first_perturbed_frame - LOOK_AHEAD <= is_affected.nonzero().min() < first_perturbed_frame


@pytest.mark.parametrize("frame_count", [37, 64])
def test_refiner_is_invariant_to_padding(frame_count):
    refiner = load_network(Refiner, REFINER_PATH, CPU)
    features = sample_uniform(1, frame_count, 1 + BAND_COUNT, 4)
    padded_mask = refiner(F.pad(features, (0, 0, 0, 0, 0, 50))).mask
    torch.testing.assert_close(padded_mask[:, :frame_count], refiner(features).mask, atol=1e-4, rtol=0)


@pytest.mark.parametrize("frame_count", [37, 64])
def test_embedder_is_invariant_to_padding(frame_count):
    embedder = load_network(Embedder, EMBEDDER_PATH, CPU)
    power = sample_uniform(1, frame_count, MEL_COUNT)
    padded_vectors = embedder(F.pad(power, (0, 0, 0, 50)))
    vector_count = math.ceil(frame_count / STRIDE)
    torch.testing.assert_close(padded_vectors[:, :vector_count], embedder(power), atol=1e-3, rtol=1e-4)


def test_assigner_is_permutation_equivariant_and_scale_invariant():
    assigner = load_network(Assigner, ASSIGNER_PATH, CPU)
    masks, power, features, frame_mask = make_assigner_inputs(30)
    expected = apply_assigner(assigner, masks, power, features, frame_mask).flip(1)
    actual = apply_assigner(assigner, masks.flip(1), 9 * power, features.flip(1), frame_mask)
    torch.testing.assert_close(actual, expected)


def test_assigner_is_invariant_to_padding():
    assigner = load_network(Assigner, ASSIGNER_PATH, CPU)
    masks, power, features, frame_mask = make_assigner_inputs(30)
    padded_inputs = [F.pad(tensor, (0, 0, 0, 20)) for tensor in (masks, power, features)]
    padded_output = apply_assigner(assigner, *padded_inputs, F.pad(frame_mask, (0, 20)))
    torch.testing.assert_close(padded_output[:, :, :30], apply_assigner(assigner, masks, power, features, frame_mask))
