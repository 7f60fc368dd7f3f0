"""The CUDA calls of a capture, against mocks, and the counting of launches."""

from unittest.mock import MagicMock

import pytest
import torch

from speechmc.inference import graphs
from speechmc.inference.graphs import GraphPool
from speechmc.inference.launches import count_launches

DEVICE = torch.device("cuda", 1)


@pytest.fixture
def cuda(monkeypatch):
    """A mock of `torch.cuda`, on which `private` is `torch._C`."""
    mock_torch = MagicMock(inference_mode=torch.inference_mode)
    mock_torch._C = mock_torch.cuda.private
    mock_torch.cuda.stream.return_value.__exit__.return_value = False
    mock_torch.cuda.device.return_value.__exit__.return_value = False
    monkeypatch.setattr(graphs, "torch", mock_torch)
    monkeypatch.setattr(graphs, "_INVALIDATED_GRAPHS", [])
    return mock_torch.cuda


def test_graphs_share_a_stream_and_a_memory_pool(cuda):
    pool = GraphPool()
    graph = cuda.CUDAGraph.return_value
    assert pool.capture_graph(lambda: "outputs", DEVICE) == (graph.replay, "outputs")
    pool.capture_graph(lambda: None, DEVICE)
    cuda.device.assert_called_with(DEVICE)
    cuda.Stream.assert_called_once()
    pools = [call.kwargs["pool"] for call in graph.capture_begin.call_args_list]
    assert pools == [cuda.graph_pool_handle.return_value, graph.pool.return_value]


def test_only_the_step_runs_in_inference_mode(cuda):
    modes = []
    cuda.CUDAGraph.return_value.capture_begin.side_effect = lambda **_: modes.append(torch.is_inference_mode_enabled())
    with torch.inference_mode():
        GraphPool().capture_graph(lambda: modes.append(torch.is_inference_mode_enabled()), DEVICE)
    assert modes == [False, True]


def test_invalidated_capture_restores_the_stream_the_allocator_and_the_generator(cuda):
    failed_graph = MagicMock()
    trivial_graph = MagicMock()
    cuda.CUDAGraph.side_effect = [failed_graph, trivial_graph]
    failed_graph.capture_end.side_effect = RuntimeError("a previous error during capture")
    with pytest.raises(RuntimeError, match="not permitted"):
        GraphPool().capture_graph(MagicMock(side_effect=RuntimeError("not permitted")), DEVICE)
    cuda.stream.return_value.__exit__.assert_called_once()
    cuda.private._cuda_endAllocateToPool.assert_called_once()
    trivial_graph.capture_end.assert_called_once()
    assert not graphs._CAPTURE_LOCK.locked()


@pytest.mark.parametrize("is_inference", [False, True])
def test_launches_exclude_views_and_bytes_exclude_unread_elements(is_inference):
    table = torch.ones(1000, 10)
    index = torch.arange(4)
    with torch.inference_mode(is_inference), count_launches() as counts:
        rows = table.reshape(1000, 2, 5).flatten(1)[index]
        rows.mul(rows[:1].expand(4, 10))
    assert counts.launch_count == 2
    assert counts.byte_count == (160 + 32 + 160) + (160 + 40 + 160)
