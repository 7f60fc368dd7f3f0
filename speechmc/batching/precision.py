"""Running in float32 without gradients or autocast, whatever the caller has set. All state here is thread-local."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only


@contextmanager
def use_inference_precision(device: torch.device) -> Iterator[None]:
    """Compute in float32 on `device`, without gradients or autocast. Other threads are unaffected."""
    default_dtype = nullcontext() if torch.get_default_dtype() == torch.float32 else _Float32Default()
    no_cpu_autocast = torch.autocast("cpu", enabled=False)
    no_device_autocast = torch.autocast(device.type, enabled=False)
    with torch.inference_mode(), no_cpu_autocast, no_device_autocast, default_dtype:
        yield


class _Float32Default(TorchFunctionMode):
    """Acts as `torch.set_default_dtype(torch.float32)`, which is process-wide, would for this thread alone."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        if not isinstance(result, Tensor) or result.dtype != torch.get_default_dtype():
            return result
        arguments = tree_leaves((args, kwargs))
        if function in (Tensor.double, Tensor.half, Tensor.bfloat16) or any(map(_determines_dtype, arguments)):
            return result
        if not any(isinstance(argument, Tensor) for argument in arguments):
            return function(*args, **kwargs | {"dtype": torch.float32})
        # Integers or booleans were promoted to the default dtype.
        return function(*tree_map_only(Tensor, _promote_integers, args), **kwargs).float()


def _promote_integers(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.bool else tensor.float()


def _determines_dtype(argument: object) -> bool:
    if isinstance(argument, Tensor):
        return argument.dtype != torch.float32 and (argument.is_floating_point() or argument.is_complex())
    return isinstance(argument, torch.dtype | np.ndarray)
