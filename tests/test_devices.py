"""CUDA tests. Most use a simulated GPU; those marked `cuda` need a real one."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import speechmc
from speechmc import Adapted, Autoregressive, Collapsed, Library, MaximumLikelihood, PaperFilter, PaperGibbs, Settings
from speechmc.audio.stream import Chunk
from speechmc.batching.batcher import Batcher
from speechmc.batching.blocks import Recording, collect_results
from speechmc.batching.transfers import HOST, collate_tensors, defer_downloads, move_to_device
from speechmc.dsp import stft
from speechmc.dsp.mel import compute_mel_power
from speechmc.engine.block_processor import BlockProcessor, _run_refiner
from speechmc.engine.engine import Engine
from speechmc.engine.registry import make_filter, make_sampler
from speechmc.evaluation.conversations import compute_diarization_errors
from speechmc.gibbs.collapsed.chains import sample_block_variates
from speechmc.gibbs.protocol import Request
from speechmc.inference.acceleration import Accelerator, bind_step
from speechmc.inference.launches import count_launches
from speechmc.inference.randomness import Randomness
from speechmc.speakers.prior import make_speaker_prior
from speechmc.speakers.profiles import load_embedder
from tests.compilation import assert_step_compiles
from tests.helpers import (
    RATE,
    SPEAKER_NAMES,
    add_noise,
    compute_si_sdr_gain,
    load_enrollment,
    load_speech,
    make_conversation,
    read_csv_rows,
    resample_to,
    si_sdr,
)
from tests.simulated_gpu import DEVICE, SimulatedGpu

SAMPLERS = [
    Collapsed(sweeps=4),
    Autoregressive(sweeps=4, burn_in=1),
    PaperGibbs(sweeps=4, burn_in=1),
    MaximumLikelihood(),
]
FILTERS = [Adapted(particles=16), PaperFilter(particles=16)]
SPEAKER_PAIR = ("cori", "john")
CPU_SETTINGS = Settings(device="cpu")
SMALL_FILTER_SETTINGS = Settings(filter=Adapted(particles=16))
MAX_SYNCS_PER_PASS = 8  # per batch, independent of the number of clips


@pytest.fixture
def gpu(monkeypatch):
    return SimulatedGpu(monkeypatch)


@pytest.fixture
def uncached_library(library_file):
    """A library whose models are not yet cached on any device."""
    return Library.load(library_file)


def count_syncs(gpu, function):
    """Return the synchronization count and the result of `function()`, after a warm-up call that loads the models."""
    with gpu:
        function()
        gpu.sync_count = 0
        result = function()
    return gpu.sync_count, result


def make_mixture(seconds, index=0):
    return load_speech("cori", index, seconds) + load_speech("john", index + 1, seconds)


def upload_short_clip():
    """Return a unit-variance batch (1, sample) on the simulated GPU."""
    return torch.from_numpy(20 * load_speech("john", seconds=0.3))[None].to(DEVICE)


def get_class_name(value):
    return type(value).__name__


def test_simulated_gpu_raises_device_errors_and_counts_syncs(gpu):
    with gpu:
        ones = torch.ones(2, device=DEVICE)
        with pytest.raises(RuntimeError, match="both devices"):
            ones[:1].exp() + torch.ones(2)
        with pytest.raises(TypeError, match="array"):
            ones.numpy()
        assert (ones * torch.tensor(2.0)).device == DEVICE
        assert ones.cpu().numpy().tolist() == ones[ones > 0].tolist()
    assert gpu.sync_count == 3


@pytest.mark.parametrize("sampler_settings", SAMPLERS, ids=get_class_name)
def test_sampler_never_synchronizes(gpu, uncached_library, sampler_settings):
    def run_sampler():
        audio = upload_short_clip()
        request = Request(audio, audio.new_zeros(1, 4), enhance=type(sampler_settings) is not MaximumLikelihood)
        sampler = make_sampler(Settings(sampler=sampler_settings), uncached_library, DEVICE)
        return sampler.infer(request, Randomness(0, DEVICE)).evidence.device

    assert count_syncs(gpu, run_sampler) == (0, DEVICE)


@pytest.mark.parametrize("filter_settings", FILTERS, ids=get_class_name)
def test_filter_synchronizes_only_to_count_distinct_particles(gpu, uncached_library, filter_settings):
    def run_filter():
        speaker_indices = torch.arange(2, device=DEVICE)[None]
        particle_filter = make_filter(Settings(filter=filter_settings), uncached_library, DEVICE)
        return particle_filter.separate(upload_short_clip(), speaker_indices, Randomness(0, DEVICE)).sources.device

    frame_count = stft.stft(torch.zeros(round(0.3 * RATE))).shape[0]
    expected_count = frame_count if isinstance(filter_settings, PaperFilter) else 0
    assert count_syncs(gpu, run_filter) == (expected_count, DEVICE)


@pytest.mark.parametrize(("rate", "channel_count"), [(RATE, 1), (48_000, 2)])
def test_enhance_sync_count_is_independent_of_batch_size(gpu, uncached_library, rate, channel_count):
    clips = []
    for index in range(9):
        noisy = add_noise(load_speech(SPEAKER_NAMES[index % 3], index, 1 + index / 50))
        clips.append(np.stack([resample_to(noisy, rate)] * channel_count))

    small_batch_syncs, _ = count_syncs(gpu, partial(speechmc.enhance, clips[:2], rate, uncached_library))
    large_batch_syncs, gpu_results = count_syncs(gpu, partial(speechmc.enhance, clips, rate, uncached_library))
    assert small_batch_syncs == large_batch_syncs <= MAX_SYNCS_PER_PASS

    cpu_results = speechmc.enhance(clips, rate, uncached_library, settings=CPU_SETTINGS)
    for gpu_result, cpu_result in zip(gpu_results, cpu_results):
        assert gpu_result.speaker == cpu_result.speaker
        assert si_sdr(gpu_result.audio[0], cpu_result.audio[0]) > 50


def test_separate_sync_count_is_independent_of_batch_size(gpu, uncached_library):
    def separate_batch(batch_size):
        mixtures = [make_mixture(0.5, index) for index in range(batch_size)]
        speechmc.separate(mixtures, RATE, uncached_library, speakers=SPEAKER_PAIR, settings=SMALL_FILTER_SETTINGS)

    small_batch_syncs, _ = count_syncs(gpu, partial(separate_batch, 2))
    large_batch_syncs, _ = count_syncs(gpu, partial(separate_batch, 6))
    assert small_batch_syncs == large_batch_syncs <= 2 * MAX_SYNCS_PER_PASS


def test_enrollment_and_diarization_on_the_gpu_match_the_cpu(gpu):
    # Both speakers are enrolled, so the chains find one mode. Between modes, rounding would decide the comparison.
    conversation = make_conversation(SPEAKER_PAIR, 15, overlap=1)
    noisy = add_noise(sum(conversation.tracks.values()), 20)
    with gpu:
        library = speechmc.enroll({name: load_enrollment(name, 3) for name in SPEAKER_PAIR}, sample_rate=RATE)
        assert gpu.upload_count > 0
        separation = speechmc.separate(noisy, RATE, library, history=True, settings=SMALL_FILTER_SETTINGS)
    cpu_result = speechmc.identify(noisy, RATE, library, settings=CPU_SETTINGS)
    errors, _ = compute_diarization_errors(estimate=separation.turns, reference=cpu_result.turns, enrolled=SPEAKER_PAIR)
    assert set(separation.speakers) == set(cpu_result.speakers) == set(SPEAKER_PAIR)
    assert errors.rate < 0.05
    assert separation.conversation is not None


def test_overlapped_conversation_with_an_unknown_speaker_matches_the_cpu(gpu, uncached_library):
    library = speechmc.Library({name: uncached_library[name] for name in SPEAKER_PAIR})
    noisy = add_noise(sum(make_conversation(SPEAKER_NAMES, 15, overlap=1).tracks.values()), 20)
    agreement_count = 0
    for seed in range(3):  # both devices use the same random numbers, but rounding may send a chain to another mode
        with gpu:
            gpu_result = speechmc.identify(noisy, RATE, library, settings=Settings(seed=seed))
        cpu_result = speechmc.identify(noisy, RATE, library, settings=Settings(seed=seed, device="cpu"))
        agreement_count += gpu_result.speakers == cpu_result.speakers
    assert agreement_count >= 2


def test_separation_by_count_with_history_runs_on_the_gpu(gpu, uncached_library):
    with gpu:
        separation = speechmc.separate(
            make_mixture(1), RATE, uncached_library, count=2, history=True, settings=SMALL_FILTER_SETTINGS
        )
    assert gpu.upload_count > 0
    assert separation.history is not None
    assert len(separation.speakers) == 2


def test_waveform_draws_stay_on_the_gpu(gpu, uncached_library):
    noisy = torch.from_numpy(add_noise(load_speech("john", seconds=1), 20))
    with gpu:
        result = speechmc.enhance(noisy.to(DEVICE), RATE, uncached_library, samples=2)
        assert result.samples.device == DEVICE


def test_chains_run_to_their_targets_on_the_gpu(gpu, uncached_library):
    clips = [add_noise(load_speech("john", seconds=0.5), snr_db) for snr_db in (0, 20)]
    settings = Settings(sampler=Collapsed(target_rhat=10, max_sweeps=8))
    with gpu:
        results = speechmc.enhance(clips, RATE, uncached_library, draws=True, settings=settings)
    assert [result.converged for result in results] == [True, True]
    assert [result.draws["log_density"].shape for result in results] == [(2, 8), (2, 8)]


def test_stream_runs_on_the_gpu(gpu, uncached_library):
    noisy = add_noise(load_speech("john", seconds=1), 20)
    with gpu:
        stream = speechmc.Stream(RATE, uncached_library)
        updates = [stream.push(noisy), stream.flush()]
    assert gpu.upload_count > 0
    assert sum(len(update.audio) for update in updates) == len(noisy)


@pytest.mark.parametrize(("task", "method"), [("enhance", "collapsed"), ("separate", "adapted")])
@pytest.mark.usefixtures("without_figures")
def test_sweep_sync_count_is_independent_of_batch_size(gpu, command, task, method):
    overrides = [f"task={task}", f"methods=[{method}]", "snrs=[5]", "batch_trials=99", "filter.particles=16"]
    overrides += ["data.test_utterances=1", "data.clip_seconds=0.6"]
    sync_counts = {}
    with gpu:
        for run_name, repeats in {"warm_up": 1, "small": 1, "large": 4}.items():
            gpu.sync_count = 0
            assert command("evaluate", *overrides, f"repeats={repeats}", f"hydra.run.dir={run_name}")[0] == 0
            sync_counts[run_name] = gpu.sync_count
    assert sync_counts["small"] == sync_counts["large"] > 0
    assert len(read_csv_rows(Path("large/trials.csv"))) == 2 * 12


def test_simulated_gpu_rejects_atomic_sums(gpu):
    with gpu:
        values = torch.tensor([0.5, 0.25, 2.0], device=DEVICE)
        index = torch.tensor([1, 1, 0], device=DEVICE)
        with pytest.raises(RuntimeError, match="not deterministic"):
            values.new_zeros(2).index_add_(0, index, values)


@pytest.mark.parametrize("is_simulated", [True, pytest.param(False, marks=pytest.mark.cuda)])
def test_overlapped_transfers_return_their_values(request, is_simulated):
    device = DEVICE if is_simulated else torch.device("cuda")
    batches = [torch.full((2, 2**19), float(value)) for value in range(4)]
    with request.getfixturevalue("gpu") if is_simulated else nullcontext(), defer_downloads():
        results = [move_to_device(collate_tensors(list(batch), device).mul(2).T, HOST) for batch in batches]
    torch.testing.assert_close(results, [2 * batch.T for batch in batches])
    assert not any(result.is_pinned() for result in results if not is_simulated)


def test_host_does_not_wait_for_a_deferred_download(gpu):
    with gpu:
        with defer_downloads():
            result = move_to_device(move_to_device(torch.ones(2), DEVICE), HOST)
            assert gpu.sync_count == 0
        assert (gpu.sync_count, result.tolist()) == (1, [1, 1])


def test_batch_capacity_is_proportional_to_the_gpu_memory(monkeypatch):
    def get_capacity(total_memory):
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=total_memory))
        return Batcher(DEVICE).scale_memory(8).capacity_samples

    assert get_capacity(80 * 10**9) == 10 * get_capacity(8 * 10**9)


def test_batch_out_of_memory_is_halved_and_then_runs_without_graphs():
    batcher = Batcher(HOST, accelerator=Accelerator(HOST, cuda_graph=True))
    batch_sizes = []

    def negate_items(items):
        batch_sizes.append(len(items))
        negated = bind_step(torch.neg, call_count=1)(torch.tensor(items))
        if batcher.accelerator.is_enabled:
            raise torch.OutOfMemoryError
        return negated.tolist()

    with count_launches():
        assert batcher.map_batches(negate_items, [1, 2], lambda item: 1) == [-1, -2]
    assert batch_sizes == [2, 1, 1, 1]


def test_mixed_lengths_and_counts_share_graphs_and_keep_their_results(uncached_library):
    """Nine or ten stereo clips at 8 kHz, whose maximum lengths lie in one bucket, in the three batches of one job."""
    speech = np.stack([resample_to(add_noise(load_speech("john", seconds=1)), 8000)] * 2)
    batches = [
        [speech[:, : length - 9 * index] for index in range(count)]
        for count, length in ((10, 4000), (9, 3900), (10, 3700))
    ]
    prior = make_speaker_prior(uncached_library, 0.5)

    def enhance_clips(engine, clips):
        recordings = [Recording(lambda clip=clip: [Chunk(torch.tensor(clip), 8000)], prior, None) for clip in clips]
        return [tracks for _, tracks in collect_results(engine.enhance(recordings))]

    engine = Engine(uncached_library, Settings(cuda_graph=True, device="cpu"))
    with count_launches():
        *_, results = [enhance_clips(engine, clips) for clips in batches]
    capture_counts = engine.batcher.accelerator.setup_counts["cuda_graph"]
    assert capture_counts.pop(sample_block_variates) == 2  # for the sweeps before and after the speaker update
    assert set(capture_counts.values()) == {1}
    for tracks, expected in zip(results, enhance_clips(Engine(uncached_library, CPU_SETTINGS), batches[-1])):
        assert si_sdr(tracks[0, 0].numpy(), expected[0, 0].numpy()) > 50


def test_networks_compile(uncached_library):
    processor = BlockProcessor(uncached_library, CPU_SETTINGS, HOST)
    audio = torch.from_numpy(20 * add_noise(load_speech("john", seconds=0.5)))[None]
    posterior = processor.sampler.infer(Request(audio, torch.zeros(1, 4), enhance=True), Randomness(0)).posterior
    assert_step_compiles(_run_refiner, processor._refiner, True, False, posterior)
    assert_step_compiles(load_embedder(HOST), compute_mel_power(audio))


def test_replayed_sampler_matches_eager_mode(uncached_library):
    clip = add_noise(load_speech("john", seconds=0.5))
    expected = speechmc.enhance(clip, RATE, uncached_library, settings=CPU_SETTINGS)
    settings = Settings(sampler=Collapsed(cuda_graph=True), cuda_graph=False, device="cpu")
    with count_launches() as counts:
        result = speechmc.enhance(clip, RATE, uncached_library, settings=settings)
    assert counts.replay_count > 0
    np.testing.assert_allclose(result.audio, expected.audio, atol=1e-5)


def test_replayed_filter_matches_eager_mode(uncached_library):
    def separate_track(cuda_graph):
        settings = Settings(filter=Adapted(particles=16, cuda_graph=cuda_graph), cuda_graph=False, device="cpu")
        separation = speechmc.separate(
            make_mixture(0.4), RATE, uncached_library, speakers=SPEAKER_PAIR, settings=settings
        )
        return separation.sources["john"]

    expected = separate_track(cuda_graph=False)
    with count_launches() as counts:
        np.testing.assert_allclose(separate_track(cuda_graph=True), expected, atol=1e-5)
    assert counts.replay_count > counts.capture_count > 0


@pytest.mark.cuda
@pytest.mark.parametrize("sampler", [Collapsed(), Collapsed(cuda_graph=True), Autoregressive(), PaperGibbs()])
def test_devices_agree_on_enhancement(library, sampler):
    clips = [add_noise(load_speech(name), 10) for name in SPEAKER_NAMES]
    cpu_results, cuda_results, repeated_results = (
        speechmc.enhance(clips, RATE, library, settings=Settings(sampler=sampler, device=device))
        for device in ("cpu", "cuda", "cuda")
    )
    for cpu_result, cuda_result, repeated_result in zip(cpu_results, cuda_results, repeated_results, strict=True):
        assert si_sdr(cuda_result.audio, cpu_result.audio) > 20
        assert cuda_result.snr_db == pytest.approx(cpu_result.snr_db, abs=1)
        np.testing.assert_array_equal(cuda_result.audio, repeated_result.audio)
    if isinstance(sampler, Collapsed):
        assert tuple(result.speaker for result in cuda_results) == SPEAKER_NAMES


@pytest.mark.cuda
@pytest.mark.parametrize("filter_settings", [Adapted(), Adapted(cuda_graph=True), PaperFilter(particles=512)])
def test_devices_agree_on_separation(library, filter_settings):
    targets = [load_speech("cori", index) for index in range(4)]
    mixtures = [make_mixture(2, index) for index in range(4)]
    mean_gain_db = {}
    for device in ("cpu", "cuda"):
        settings = Settings(filter=filter_settings, device=device)
        separations = speechmc.separate(mixtures, RATE, library, speakers=SPEAKER_PAIR, settings=settings)
        estimates = [separation.sources["cori"] for separation in separations]
        mean_gain_db[device] = np.mean(list(map(compute_si_sdr_gain, estimates, mixtures, targets)))
    assert mean_gain_db["cuda"] == pytest.approx(mean_gain_db["cpu"], abs=1.5)
