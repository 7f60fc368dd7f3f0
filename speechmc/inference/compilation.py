"""`torch.compile` for one argument signature at a time."""

import os
import shutil
from collections.abc import Callable, Hashable
from functools import lru_cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from speechmc.inference.launches import list_tensors
from speechmc.inference.static_step import Arguments

_MAX_CACHED_FUNCTIONS = 128
# Without `deterministic`, Inductor selects the block sizes of reductions by timing, which changes their rounding.
_COMPILE_OPTIONS: dict[str, Any] = {"backend": "inductor", "options": {"deterministic": True}}


def find_missing_compiler(device: torch.device) -> str | None:
    """Return the name of a tool that Inductor needs for `device` and that is not installed, or None."""
    if device.type != "cuda":
        return None if _has_program("CXX", "g++", "clang++", "cl") else "a C++ compiler"
    if find_spec("triton") is None:
        return "Triton"
    return None if _has_program("CC", "gcc", "clang", "cl") else "a C compiler"


@lru_cache(maxsize=_MAX_CACHED_FUNCTIONS)
def compile_function(function: Callable[..., Any], signature: Hashable) -> Callable[..., Any]:
    """Return `function` compiled as one graph with static shapes, to be called only with arguments of `signature`.

    The result does not depend on which signatures were compiled before, as it would with dynamic shapes.
    """
    return _CompiledFunction(function)


class _CompiledFunction:
    """Records the operators of its first call, and compiles those.

    Dynamo would trace through `functools.cache`, and so rebuild and upload every cached constant in each call, which
    also prevents a capture. A recorded graph refers to the cached tensors. It is a new code object too, so that no
    signature counts towards the recompile limit of another.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._compiled: Callable[..., list[Tensor]] | None = None
        self._output_template = Arguments.flatten(())  # with `Tensor` for each tensor

    def __call__(self, *arguments: Any) -> Any:
        flattened = Arguments.flatten(arguments)
        if self._compiled is None:
            graph = self._record_graph(flattened.clone())
            self._compiled = torch.compile(graph.forward, fullgraph=True, dynamic=False, **_COMPILE_OPTIONS)
        tensors = iter(self._compiled(*flattened.list_tensors()))
        leaves, structure = self._output_template
        return tree_unflatten([next(tensors) if leaf is Tensor else leaf for leaf in leaves], structure)

    def _record_graph(self, arguments: Arguments) -> torch.nn.Module:
        from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

        def call_function(*tensors: Tensor) -> list[Tensor]:  # these are the tensors of `arguments` themselves
            leaves, structure = tree_flatten(self._function(*arguments.unflatten()))
            self._output_template = Arguments(
                [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure
            )
            return list_tensors(leaves)

        return make_fx(call_function)(*arguments.list_tensors())


def _has_program(variable: str, *default_names: str) -> bool:
    """Return whether the program in the environment variable `variable`, or else one of `default_names`, exists."""
    names = [os.environ[variable]] if variable in os.environ else default_names
    return any(map(shutil.which, names))
