"""Per-row random streams: their distributions, their independence, and their invariance to the batch."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from speechmc.inference.randomness import Randomness
from speechmc.inference.streams import RowRandomness, compute_stream_keys

MIN_P_VALUE = 1e-6
MAX_Z_SCORE = 5.5
SEEDS = st.integers(0, 2**32 - 1)


def make_streams(keys, seed=0):
    return RowRandomness(seed, torch.tensor(list(keys), dtype=torch.int32))


@pytest.mark.parametrize("randomness", [Randomness(0), make_streams(range(100))], ids=["generator", "rows"])
def test_samples_have_their_exact_distributions(randomness):
    samples = {
        stats.uniform(): randomness.uniform(100, 10, 50),
        stats.norm(): randomness.normal(100, 500),
        stats.gumbel_r(): randomness.gumbel(100, 500),
        **{stats.gamma(shape): randomness.gamma(torch.full((100, 500), shape)) for shape in (0.3, 1.0, 7.5, 5000.0)},
    }
    for distribution, values in samples.items():
        assert stats.kstest(values.flatten().numpy(), distribution.cdf).pvalue > MIN_P_VALUE


@given(SEEDS)
def test_samples_are_uncorrelated_across_rows_indices_calls_and_forks(seed):
    streams = make_streams(range(8), seed)
    fork = streams.fork()
    draws = [source.normal(8, 2, 2000) for source in (streams, streams, fork, fork, make_streams(range(8), seed ^ 1))]
    series = torch.stack(draws).flatten(0, 2)
    series = torch.cat([series[:, 1:], series[:, :-1]])  # with each one's own lag
    correlation = np.corrcoef(series.numpy())[np.triu_indices(len(series), 1)]
    z_scores = correlation * np.sqrt(series.shape[1])
    assert np.abs(z_scores).max() < MAX_Z_SCORE + 1  # the largest of 12,720
    assert z_scores.std() == pytest.approx(1, abs=0.05)


@given(SEEDS, st.integers(1, 40))
def test_row_is_independent_of_batch_and_padding(seed, padding):
    alone = make_streams([-7], seed)
    batched = make_streams([3, -7, 11], seed)
    for _ in range(3):
        assert torch.equal(alone.uniform(1, 5, 4)[0], batched.uniform(3, 5 + padding, 4 + padding)[1, :5, :4])
    assert torch.equal(alone.normal(1, 6), batched.select_rows(torch.tensor([1])).normal(1, 6))


def test_stream_key_ignores_level_and_padding_but_not_content():
    audio = torch.randn(50, 4000, generator=torch.Generator().manual_seed(0))
    keys = compute_stream_keys(audio)
    assert len(keys.unique()) == len(audio)
    assert len(compute_stream_keys(audio + 100).unique()) == len(audio)
    assert torch.equal(compute_stream_keys(torch.nn.functional.pad(0.3 * audio, (0, 999))), keys)


def test_draws_trace_without_a_graph_break():
    def draw(randomness):
        return randomness.normal(2, 3) + randomness.gamma(torch.ones(2, 3))

    compiled = torch.compile(draw, fullgraph=True, backend="eager")
    traced_streams = make_streams([1, 2])
    eager_streams = make_streams([1, 2])
    for _ in range(2):
        assert torch.equal(compiled(traced_streams), draw(eager_streams))
