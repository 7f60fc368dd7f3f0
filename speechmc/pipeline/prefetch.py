"""Decoding in a thread pool while the engine processes the previous batch, in bounded memory."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future
from typing import Generic, NamedTuple, TypeVar

from speechmc.audio.stream import Chunk
from speechmc.errors import AudioError

Item = TypeVar("Item")

_MAX_PREFETCHED_FILES = 4096


class _DecodedChunks(NamedTuple):
    """Consecutive chunks of one file."""

    chunks: list[Chunk]
    sample_count: int
    is_last: bool
    error: AudioError | None  # raised by the decoder after `chunks`


class PrefetchingDecoder(Generic[Item]):
    """Decodes files ahead of their consumer.

    Args:
        pool: The decoder threads.
        max_samples: The approximate limit on the number of buffered samples.
        file_fraction: The fraction of `max_samples` that one file may buffer.
    """

    def __init__(self, pool: Executor, max_samples: int, file_fraction: float) -> None:
        self._pool = pool
        self._max_samples = max_samples
        self._max_file_samples = round(max_samples * file_fraction)
        self._buffered_samples = 0
        self._lock = threading.Lock()

    def prefetch_items(
        self, items: Iterable[Item], read_chunks: Callable[[Item], Iterator[Chunk]]
    ) -> Iterator[tuple[Item, Iterator[Chunk]]]:
        """Yield each of `items` in order with its `read_chunks(item)`. Consume those before the next item."""
        queue: deque[tuple[Item, Iterator[Chunk], Future[_DecodedChunks]]] = deque()
        remaining_items = iter(items)
        mean_file_samples = self._max_file_samples  # an exponential moving average, which sets the queue's length
        while True:
            while len(queue) < min(_MAX_PREFETCHED_FILES, self._max_samples // mean_file_samples):
                item = next(remaining_items, None)
                if item is None:
                    break
                chunks = read_chunks(item)
                queue.append((item, chunks, self._pool.submit(self._decode_chunks, chunks, is_speculative=True)))
            if not queue:
                return
            item, chunks, future = queue.popleft()
            file_samples = future.result().sample_count
            if not 0 < file_samples < self._max_file_samples:  # 0 if the buffer was full, so the size is unknown
                file_samples = self._max_file_samples
            mean_file_samples = max(1, (3 * mean_file_samples + file_samples) // 4)
            yield item, self._iterate_chunks(chunks, future)

    def prefetch_chunks(self, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
        """Return an iterator over the `chunks` of one file, whose decoding starts immediately."""
        return self._iterate_chunks(chunks, self._pool.submit(self._decode_chunks, chunks, is_speculative=False))

    def _decode_chunks(self, chunks: Iterator[Chunk], *, is_speculative: bool) -> _DecodedChunks:
        """Decode up to the per-file limit. If `is_speculative`, also stop when the shared buffer is full."""
        decoded: list[Chunk] = []
        sample_count = 0
        while sample_count < self._max_file_samples:
            if is_speculative and self._buffered_samples >= self._max_samples:
                break
            try:
                chunk = next(chunks, None)
            except AudioError as error:
                return _DecodedChunks(decoded, sample_count, is_last=True, error=error)
            if chunk is None:
                return _DecodedChunks(decoded, sample_count, is_last=True, error=None)
            decoded.append(chunk)
            sample_count += chunk.samples.numel()
            with self._lock:
                self._buffered_samples += chunk.samples.numel()
        return _DecodedChunks(decoded, sample_count, is_last=False, error=None)

    def _iterate_chunks(self, chunks: Iterator[Chunk], future: Future[_DecodedChunks]) -> Iterator[Chunk]:
        """Yield the chunks of `future` and then the rest of `chunks`, always decoding one group ahead."""
        while True:
            decoded = future.result()
            with self._lock:
                self._buffered_samples -= decoded.sample_count
            if not decoded.is_last:
                future = self._pool.submit(self._decode_chunks, chunks, is_speculative=False)
            yield from decoded.chunks
            if decoded.error is not None:
                raise decoded.error
            if decoded.is_last:
                return
