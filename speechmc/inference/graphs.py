"""CUDA graph capture and replay, which remove the kernel launch overhead of a step with fixed shapes."""

import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from speechmc.inference.launches import emulate_capture, get_active_counts

Replay = Callable[[], None]

_CAPTURE_LOCK = threading.Lock()  # torch supports one capture at a time in a process
_INVALIDATED_GRAPHS: list[torch.cuda.CUDAGraph] = []  # kept alive, because torch's allocators may still point to them


def can_capture(device: torch.device) -> bool:
    """Return whether steps on `device` can be replayed, either as CUDA graphs or by the emulation of those."""
    return device.type == "cuda" or get_active_counts() is not None


class GraphPool:
    """CUDA graphs that share the memory of their temporaries, so that together they need about that of the largest.

    A replay may therefore overwrite the outputs of any other graph of the pool. The graphs are destroyed together,
    because they also share the cuBLAS workspace of their capture stream.
    """

    def __init__(self) -> None:
        self._graphs: list[torch.cuda.CUDAGraph] = []
        self._stream: torch.cuda.Stream | None = None

    def capture_graph(self, function: Callable[[], Any], device: torch.device) -> tuple[Replay, Any]:
        """Capture `function`. Return a function that replays it, and the outputs that each replay writes.

        `function` must have run before, since libraries initialize on first use, which cannot be captured. After an
        error the pool must not be used again.
        """
        if device.type != "cuda" and (counts := get_active_counts()):
            return emulate_capture(function, counts)
        with _CAPTURE_LOCK, torch.cuda.device(device):  # capture uses the current device, not that of the tensors
            torch.cuda.synchronize()
            torch.cuda.empty_cache()  # during a capture, the allocator cannot release cached memory
            if self._stream is None:
                self._stream = torch.cuda.Stream()
            pool = self._graphs[0].pool() if self._graphs else torch.cuda.graph_pool_handle()
            graph = torch.cuda.CUDAGraph()
            # `torch.cuda.graph` would leave the capture stream current if the capture fails.
            with torch.cuda.stream(self._stream):
                _begin_capture(graph, pool)
                try:
                    outputs = function()
                except BaseException:
                    with suppress(RuntimeError):  # the step's error names the cause
                        _end_capture(graph, pool)
                    raise
                _end_capture(graph, pool)
            torch.cuda.current_stream().wait_stream(self._stream)
        self._graphs.append(graph)
        return graph.replay, outputs  # `replay` selects the device of the capture


def _begin_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    # This creates tensors in torch's default generator. Inference tensors would make the caller's own captures fail.
    with torch.inference_mode(False):
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")


def _end_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """End the capture of `graph`. If CUDA has invalidated it, restore the state that torch leaves behind, and raise."""
    try:
        graph.capture_end()
    except RuntimeError:
        _INVALIDATED_GRAPHS.append(graph)
        device_index = torch.cuda.current_device()
        with suppress(RuntimeError):  # raised if torch has already done this
            torch._C._cuda_endAllocateToPool(device_index, pool)
            torch._C._cuda_releasePool(device_index, pool)
        # torch's default generator rejects every draw until a capture ends successfully.
        scratch = torch.empty(1, device=torch.device("cuda", device_index))
        trivial_graph = torch.cuda.CUDAGraph()
        _begin_capture(trivial_graph, torch.cuda.graph_pool_handle())
        scratch.zero_()
        trivial_graph.capture_end()
        raise
