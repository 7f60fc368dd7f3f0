"""The CPU load, latency and SI-SDR gain of `Stream`, compared with whole-file enhancement and DeepFilterNet3.

OMP_NUM_THREADS=1 python benchmarks/stream.py --corpus CORPUS [--minutes 60]
"""

import resource
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import peers
from common import BenchmarkData, compute_mean_si_sdr, make_parser
from scipy import signal

import speechmc
from speechmc.audio.stream import Samples
from speechmc.dsp.stft import RATE

ChunkProcessor = Callable[[Samples], Samples]

CHUNK_SECONDS = 0.02


class StreamMeasurement(NamedTuple):
    """The result of streaming one recording."""

    output: Samples
    load: float  # CPU seconds per second of audio
    max_latency: float  # in seconds: buffering plus computation


def measure_stream(process_chunk: ChunkProcessor, audio: Samples, sample_rate: int) -> StreamMeasurement:
    """Pass `audio` (sample,) at `sample_rate` to `process_chunk`, in chunks of `CHUNK_SECONDS`."""
    chunk_length = round(CHUNK_SECONDS * sample_rate)
    output_chunks = []
    output_length = 0
    max_latency = 0.0
    start_time = time.process_time()
    for start in range(0, len(audio), chunk_length):
        end = start + chunk_length
        chunk_start_time = time.process_time()
        output_chunks.append(process_chunk(audio[start:end]))
        buffered_seconds = (end - output_length) / sample_rate
        max_latency = max(max_latency, buffered_seconds + time.process_time() - chunk_start_time)
        output_length += len(output_chunks[-1])
    load = (time.process_time() - start_time) / (len(audio) / sample_rate)
    return StreamMeasurement(np.concatenate(output_chunks), load, max_latency)


def measure_deep_filter_net(noisy: Samples) -> StreamMeasurement:
    """Stream `noisy` (sample,) through DeepFilterNet3 at its native rate; the input and the output are at 16 kHz."""
    network_input, _ = peers.prepare_deep_filter_net_input(noisy, RATE)
    measurement = measure_stream(peers.open_deep_filter_net().process_chunk, network_input, peers.DFN_RATE)
    return measurement._replace(output=signal.resample_poly(measurement.output, RATE, peers.DFN_RATE))


def compute_gain(output: Samples, noisy: Samples, clean: Samples) -> float:
    """Return the SI-SDR improvement in dB of `output` over `noisy`, against `clean`, over the length of `output`."""
    reference = clean[: len(output)]
    return compute_mean_si_sdr([output], [reference]) - compute_mean_si_sdr([noisy[: len(output)]], [reference])


def run_soak_test(process_chunk: ChunkProcessor, noisy: Samples, minutes: int) -> None:
    """Loop `noisy` through `process_chunk` for `minutes` of audio, and print the load and peak memory periodically."""
    one_minute = np.resize(noisy, 60 * RATE)
    for minute in range(1, minutes + 1):
        load = measure_stream(process_chunk, one_minute, RATE).load
        if minute == 1 or minute % 10 == 0:
            peak_megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
            print(f"minute {minute}: load {load:.2f}, peak memory {peak_megabytes} MB", flush=True)


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--minutes", type=int, default=0, help="of a soak test for growth in load or memory")
    arguments = parser.parse_args()
    data = BenchmarkData(arguments)
    noisy, clean = data.make_conversation(speaker_count=3)
    whole_file_output = speechmc.enhance(noisy, RATE, data.library).audio
    print(f"{'whole file':16}gain {compute_gain(whole_file_output, noisy, clean):5.2f} dB")

    stream = speechmc.Stream(RATE, data.library, settings=speechmc.Settings(device="cpu"))
    stream.push(noisy[:RATE])  # warm-up
    stream.flush()

    def push_chunk(chunk: Samples) -> Samples:
        return stream.push(chunk).audio

    measurements = {"stream": measure_stream(push_chunk, noisy, RATE), "DeepFilterNet3": measure_deep_filter_net(noisy)}
    for name, (output, load, max_latency) in measurements.items():
        gain = compute_gain(output, noisy, clean)
        print(f"{name:16}gain {gain:5.2f} dB  load {load:.2f}  latency {max_latency:.2f} s")
    run_soak_test(push_chunk, noisy, arguments.minutes)


if __name__ == "__main__":
    main()
