"""A CUDA device simulated on the CPU.

Its tensors hold real values, so the whole pipeline runs. It raises the device errors that CUDA raises, and
rejects the sums that CUDA computes in a varying order.
"""

from contextlib import contextmanager
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from speechmc.batching import transfers

DEVICE = torch.device("cuda", 7)  # distinct from a real GPU's index, because constants are cached per device
_CPU = torch.device("cpu")
_SYNCHRONIZING_FUNCTIONS = {
    # These return a value, or a tensor whose shape depends on the values.
    *("item", "tolist", "__bool__", "__float__", "__int__", "__index__", "equal", "nonzero", "unique", "masked_select"),
    # These check an error code on the host.
    *("linalg_cholesky", "linalg_solve", "linalg_inv", "linalg_svd"),
}
_INDEXING_FUNCTIONS = {"__getitem__", "__setitem__"}
_TENSOR_PROPERTIES = {"device": DEVICE, "is_cuda": True, "is_cpu": False}
_CUDA_RETURN_VALUES = {
    "is_available": True,
    "device_count": DEVICE.index + 1,
    "current_device": DEVICE.index,
    "get_device_properties": SimpleNamespace(total_memory=2**31, major=7),  # no bfloat16, so it rounds as a CPU does
    "synchronize": None,
    "is_bf16_supported": True,
}


def _is_on_device(value):
    return isinstance(value, Tensor) and getattr(value.untyped_storage(), "is_on_device", False)


def _find_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _mark_on_device(tree):
    for tensor in _find_tensors(tree):
        tensor.untyped_storage().is_on_device = True


def _check_devices(name, arguments, tensors):
    """Raise the error that CUDA raises if function `name` gets these arguments, at least one of them on the device."""
    if name in ("numpy", "__array__"):
        raise TypeError("cannot convert a CUDA tensor to an array; call Tensor.cpu() first")
    if name == "copy_":
        return
    if name in _INDEXING_FUNCTIONS:
        tensors = [arguments[0], *arguments[2:]]  # the index may be on the CPU
    if any(isinstance(tensor, Tensor) and tensor.ndim > 0 and not _is_on_device(tensor) for tensor in tensors):
        raise RuntimeError(f"{name} got tensors on both devices")


def _is_synchronizing(name, arguments):
    if name in _INDEXING_FUNCTIONS:
        return any(index.dtype == torch.bool for index in _find_tensors(arguments[1]))
    return name in _SYNCHRONIZING_FUNCTIONS


def _is_nondeterministic(name, arguments):
    """Return whether CUDA's result would depend on the order of atomic writes to one element."""
    if name.rstrip("_") not in ("index_add", "scatter_add"):
        return False
    axis, index, values = arguments[1:4]
    index_axis = axis if index.ndim > 1 else 0
    has_repeats = (index.sort(index_axis).values.diff(dim=index_axis) == 0).any()
    return values.is_floating_point() and bool(has_repeats & (values != values.round()).any())


class _Stream:
    """A stream whose device-to-host copies complete only when the host waits for them."""

    def __init__(self, gpu):
        self._gpu = gpu
        self.pending_copies = []

    def wait_stream(self, stream):
        pass

    def record_event(self):
        copies = self.pending_copies
        self.pending_copies = []

        def synchronize():
            self._gpu.sync_count += 1
            for destination, source in copies:
                destination.copy_(source)

        return SimpleNamespace(synchronize=synchronize)


class SimulatedGpu(TorchFunctionMode):
    """A context manager in which `DEVICE` is available.

    Attributes:
        sync_count: The number of times that the host has blocked on the device.
        upload_count: The number of host-to-device copies.
    """

    def __init__(self, monkeypatch):
        super().__init__()
        self.sync_count = 0
        self.upload_count = 0
        for name, value in _CUDA_RETURN_VALUES.items():
            monkeypatch.setattr(torch.cuda, name, lambda *_, value=value, **__: value)
        self._stream = _Stream(self)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device=None: self._stream)
        monkeypatch.setattr(torch.cuda, "stream", self._use_stream)
        monkeypatch.setattr(Tensor, "record_stream", lambda tensor, stream: None)
        monkeypatch.setattr(transfers, "_get_copy_stream", lambda device, direction: _Stream(self))
        # The simulation does not extend to graphs; tests/inference/test_acceleration.py has mocks for those.
        monkeypatch.setattr("speechmc.inference.acceleration.can_capture", lambda device: False)
        monkeypatch.setattr(
            "speechmc.inference.randomness.Randomness._make_generator",
            lambda _, seed: torch.Generator().manual_seed(seed),
        )

    @contextmanager
    def _use_stream(self, stream):
        previous_stream = self._stream
        self._stream = stream
        try:
            yield
        finally:
            self._stream = previous_stream

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        name = function.__name__
        if name == "__get__":
            property_name = function.__self__.__name__
            if property_name in _TENSOR_PROPERTIES and _is_on_device(arguments[0]):
                return _TENSOR_PROPERTIES[property_name]
            return function(*arguments)
        if name == "copy_" and options.get("non_blocking") and not _is_on_device(arguments[0]):
            self._stream.pending_copies.append((arguments[0].fill_(torch.nan), arguments[1].clone()))
            return arguments[0]
        if name in ("to", "cpu"):
            return self._transfer_tensor(name, *arguments, **options)
        return self._call_function(function, arguments, options)

    def _call_function(self, function, arguments, options):
        name = function.__name__
        tensors = _find_tensors((arguments, options))
        runs_on_device = any(map(_is_on_device, tensors))
        if runs_on_device:
            _check_devices(name, arguments, tensors)
            if _is_nondeterministic(name, arguments):
                raise RuntimeError(f"{name} with repeated indices is not deterministic on CUDA")
            if _is_synchronizing(name, arguments):
                self.sync_count += 1

        options.pop("pin_memory", None)
        requested_device = options.get("device")
        if requested_device is not None and torch.device(requested_device).type != "meta":
            runs_on_device = torch.device(requested_device).type == "cuda"
            options["device"] = _CPU
            if runs_on_device and name in ("tensor", "as_tensor"):
                self.upload_count += 1

        result = function(*arguments, **options)
        if runs_on_device and name != "copy_":
            _mark_on_device(result)
        return result

    def _transfer_tensor(self, name, tensor, *arguments, non_blocking=False, copy=False, **options):
        device = _CPU
        dtype = None
        if name == "to":
            device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)

        source_on_device = _is_on_device(tensor)
        target_on_device = source_on_device
        if device is not None:
            target_on_device = device.type == "cuda" or any(map(_is_on_device, arguments))
        if source_on_device and not target_on_device:
            self.sync_count += 1
        if target_on_device and not source_on_device:
            self.upload_count += 1

        result = tensor.to(dtype or tensor.dtype, copy=copy or source_on_device != target_on_device)
        if target_on_device:
            _mark_on_device(result)
        return result
