"""Helpers that check steps for `bind_step` on a CPU, with no compiler."""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch._dynamo.testing import CompileCounterWithBackend

from speechmc.inference import compilation
from speechmc.inference.launches import list_tensors
from speechmc.inference.static_step import Arguments, profile_step


@contextmanager
def count_compilations(backend="aot_eager"):
    """Make `compile=True` use `backend` with `fullgraph=True`. Yields a counter whose `frame_count` is the count."""
    counter = CompileCounterWithBackend(backend)
    compilation.compile_function.cache_clear()
    try:
        with (
            patch.object(compilation, "_COMPILE_OPTIONS", {"backend": counter}),
            patch.object(compilation, "find_missing_compiler", return_value=None),
        ):
            yield counter
    finally:
        compilation.compile_function.cache_clear()


def assert_step_compiles(function, *arguments, rtol=1e-4, atol=1e-5):
    """Assert that `function(*arguments)` is pure, can be captured, and compiles as one graph with the eager result."""
    with torch.inference_mode(), count_compilations() as counter:
        original = Arguments.flatten(arguments)
        assert profile_step(function, Arguments.flatten(()), original).capture_obstacle is None
        eager_arguments = original.clone()
        compiled_arguments = original.clone()
        expected = function(*eager_arguments.unflatten())
        actual = compilation.compile_function(function, original.get_signature())(*compiled_arguments.unflatten())
    assert counter.frame_count == 1
    torch.testing.assert_close(list_tensors(actual), list_tensors(expected), rtol=rtol, atol=atol, equal_nan=True)
    torch.testing.assert_close(compiled_arguments.list_counters(), eager_arguments.list_counters())
    unchanged = list_tensors(eager_arguments.leaves)
    torch.testing.assert_close(unchanged, list_tensors(original.leaves), rtol=0, atol=0, equal_nan=True)
