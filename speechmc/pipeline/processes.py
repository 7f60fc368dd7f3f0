"""The group of processes that torchrun started, or a group of one."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from typing import NamedTuple, TypeVar

import torch.distributed as dist

Item = TypeVar("Item")

_COLLECTIVE_TIMEOUT = timedelta(days=7)  # bounds the wait for the slowest process to finish its shard


class ProcessGroup(NamedTuple):
    """The `rank` of this process among `size` processes."""

    rank: int = 0
    size: int = 1

    @property
    def is_main(self) -> bool:
        """Whether this is rank 0, which prints and writes the reports."""
        return self.rank == 0

    def shard_items(self, items: Sequence[Item]) -> Sequence[Item]:
        """Return this process's round-robin shard of `items`."""
        return items[self.rank :: self.size]

    def all_gather(self, item: Item) -> list[Item]:
        """Return the `item` of every process, in rank order. This is also a barrier."""
        items = [item] * self.size
        if self.size > 1:
            dist.all_gather_object(items, item)
        return items


@contextmanager
def join_process_group() -> Iterator[ProcessGroup]:
    """Yield the current process group. Processes exchange only results, so the Gloo backend suffices on GPUs too."""
    if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield ProcessGroup()
        return
    if dist.is_initialized():
        yield ProcessGroup(dist.get_rank(), dist.get_world_size())
        return
    dist.init_process_group("gloo", timeout=_COLLECTIVE_TIMEOUT)
    try:
        yield ProcessGroup(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
