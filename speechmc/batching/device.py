"""Device selection and batch capacity."""

import os

import torch

from speechmc.errors import SetupError
from speechmc.inference.memory import get_total_memory

_CPU_BATCH_SAMPLES = 2**21  # about two minutes of audio
_CUDA_BYTES_PER_SAMPLE = 800  # 400 for the default sampler, and as much again for the memory pool of CUDA graphs


def resolve_device(name: str) -> torch.device:
    """Return the device for the setting `device=name`. Under torchrun, `auto` and `cuda` select by local rank."""
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    device_count = torch.cuda.device_count()
    if not device_count:
        raise SetupError(f"device={name}, but torch finds no CUDA GPU; use device=cpu")
    explicit_index = name.partition(":")[2]
    if explicit_index:
        index = int(explicit_index)
    else:
        index = int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())) % device_count
    if index >= device_count:
        raise SetupError(f"device={name}, but the last GPU is cuda:{device_count - 1}")
    return torch.device("cuda", index)


def get_batch_samples(device: torch.device) -> int:
    """Return the capacity of a batch of the default sampler, in 16 kHz samples: about 80 s per GB of a GPU's memory."""
    return get_total_memory(device) // _CUDA_BYTES_PER_SAMPLE if device.type == "cuda" else _CPU_BATCH_SAMPLES
