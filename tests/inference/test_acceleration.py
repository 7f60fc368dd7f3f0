"""The decisions of an `Accelerator`, and its fallback from each failure. Graphs are emulated on the CPU."""

import gc
import logging
import threading
import weakref
from functools import cache
from unittest.mock import patch

import pytest
import torch

from speechmc.errors import SetupError
from speechmc.inference import acceleration, compilation
from speechmc.inference.acceleration import (
    MAX_SETUP_COUNTS,
    Accelerator,
    bind_step,
    get_padded_size,
    round_up_to_bucket,
    use_accelerator,
)
from speechmc.inference.graphs import GraphPool
from speechmc.inference.launches import count_launches
from speechmc.inference.randomness import Randomness
from speechmc.inference.streams import RowRandomness
from tests.compilation import assert_step_compiles, count_compilations

CPU = torch.device("cpu")
CUDA = torch.device("cuda")  # an accelerator reads only its type and its memory, so the tensors may be on the CPU
WEIGHT = torch.tensor([0.5, -0.25, 0.75])


def advance_state(weight, state, randomness):
    for _ in range(4):
        state = (state * weight).tanh() + randomness.normal(*state.shape)
    return state, {"index": state.argmax(1), "is_positive": state > 0}


def scale_values(weight, values):
    return weight * values


def make_randomness(row_count=2, device=CPU):
    return RowRandomness(0, torch.arange(row_count, dtype=torch.int32, device=device))


def run_steps(accelerator, call_count, row_count=2, device=CPU, expected_count=None):
    """Return every output of `call_count` steps, and the draw that follows them."""
    randomness = make_randomness(row_count, device)
    outputs = [(torch.zeros(row_count, 3, device=device), None)]
    with use_accelerator(accelerator), torch.inference_mode():
        step = bind_step(advance_state, WEIGHT.to(device), call_count=expected_count or call_count)
        for _ in range(call_count):
            outputs.append(step(outputs[-1][0], randomness))
        return outputs[1:], randomness.uniform(row_count)


def assert_eager_result(accelerator, call_count=3, **options):
    expected = run_steps(None, call_count, **options)
    torch.testing.assert_close(run_steps(accelerator, call_count, **options), expected)


@pytest.fixture
def counts():
    with count_launches() as counts:
        yield counts


@pytest.fixture
def auto_compiler(monkeypatch):
    """An accelerator for CUDA under `compile=auto`, for which compiling is free."""
    monkeypatch.setattr(acceleration, "get_total_memory", lambda device: 2**30)
    monkeypatch.setattr(acceleration, "_COMPILE_SECONDS", 0)
    monkeypatch.setattr(acceleration, "_COMPILE_SECONDS_PER_LAUNCH", 0)
    monkeypatch.setattr(acceleration, "_CAPTURE_CALL_COUNT", 0)
    return Accelerator(CUDA, compile="auto", cuda_graph=False)


def get_warnings(caplog):
    return [
        record.getMessage()
        for record in caplog.records
        if record.levelno == logging.WARNING and record.name == acceleration.__name__
    ]


def test_buckets_are_few_and_add_less_than_a_quarter():
    sizes = range(1, 4097)
    buckets = list(map(round_up_to_bucket, sizes))
    assert all(size <= bucket < 1.25 * size for size, bucket in zip(sizes, buckets))
    assert len(set(buckets)) == 8 + 4 * 9


def test_cpu_neither_pads_nor_accelerates_by_default():
    accelerator = Accelerator(CPU)
    with use_accelerator(accelerator):
        assert [get_padded_size(size) for size in (17, 18)] == [17, 18]
    assert_eager_result(accelerator, expected_count=10**9)
    assert not any(accelerator.setup_counts.values())


def test_job_pads_to_the_first_size_in_a_bucket_or_to_the_bucket():
    with use_accelerator(Accelerator(CPU, compile=True)):
        assert [get_padded_size(size) for size in (18, 17, 19, 20, 18, 21)] == [18, 18, 20, 20, 18, 21]


def test_replay_advances_the_random_streams_and_returns_new_tensors(counts):
    assert_eager_result(Accelerator(CPU, cuda_graph=True), 5)
    assert (counts.capture_count, counts.replay_count) == (1, 5)


def test_replay_counts_once_besides_one_copy_per_dtype(counts):
    with use_accelerator(Accelerator(CPU, cuda_graph=True)):
        step = bind_step(advance_state, WEIGHT, call_count=2)
    arguments = (torch.zeros(2, 3), make_randomness())
    step(*arguments)
    previous_count = counts.launch_count
    step(*arguments)
    assert counts.launch_count - previous_count == 2 + 1 + 4


def test_replay_reads_an_argument_that_was_modified_in_place(counts):
    values = torch.ones(3)
    with use_accelerator(Accelerator(CPU, cuda_graph=True)):
        step = bind_step(scale_values, WEIGHT, call_count=2)
    step(values)
    torch.testing.assert_close(step(values.mul_(2)), 2 * WEIGHT)


def test_interleaved_bindings_share_a_graph_and_keep_their_constants(counts):
    with use_accelerator(Accelerator(CPU, cuda_graph=True)):
        steps = {factor: bind_step(scale_values, factor * WEIGHT, call_count=2) for factor in (1, 2)}
    for factor in (1, 2, 1, 2):
        torch.testing.assert_close(steps[factor](torch.ones(3)), factor * WEIGHT)
    assert counts.capture_count == 1


def test_nested_step_is_part_of_the_outer_graph(counts):
    def scale_twice(weight, values):
        inner_step = bind_step(scale_values, weight, call_count=2)
        return inner_step(inner_step(values))

    with use_accelerator(Accelerator(CPU, cuda_graph=True)):
        torch.testing.assert_close(bind_step(scale_twice, WEIGHT, call_count=1)(torch.ones(3)), WEIGHT**2)
    assert counts.capture_count == 1


def test_step_with_a_generator_runs_eagerly(counts):
    with use_accelerator(Accelerator(CPU, cuda_graph=True)):
        actual = bind_step(advance_state, WEIGHT, call_count=1)(torch.zeros(2, 3), Randomness(0))
    torch.testing.assert_close(actual, advance_state(WEIGHT, torch.zeros(2, 3), Randomness(0)))
    assert counts.capture_count == 0


def test_graph_keeps_a_cached_tensor_alive_until_the_job_ends(counts):
    cache = {"offset": torch.ones(3)}
    storage = weakref.ref(cache["offset"].untyped_storage())
    accelerator = Accelerator(CPU, cuda_graph=True)
    with use_accelerator(accelerator):
        bind_step(lambda values: values + cache["offset"], call_count=1)(WEIGHT)
    cache.clear()
    assert storage() is not None
    gc.disable()  # a reference cycle would leave the graphs to a collection, which might happen during a capture
    try:
        del accelerator
        assert storage() is None
    finally:
        gc.enable()


def test_auto_waits_until_the_batches_of_a_job_repay_a_capture(counts, caplog):
    accelerator = Accelerator(CPU)
    with caplog.at_level(logging.INFO, acceleration.__name__):
        assert_eager_result(accelerator, 10)
    assert counts.capture_count == 0
    assert "advance_state runs without cuda_graph: its calls so far do not repay" in caplog.text
    for _ in range(4):
        run_steps(accelerator, 10)
    assert counts.capture_count == 1
    run_steps(Accelerator(CPU), 10)  # another job starts from zero
    assert counts.capture_count == 1


def test_auto_counts_calls_beyond_the_expected_number(counts):
    assert_eager_result(Accelerator(CPU), 50, expected_count=1)
    assert counts.capture_count == 1


def test_auto_does_not_capture_a_step_that_is_limited_by_memory_traffic(counts):
    with use_accelerator(Accelerator(CPU)):
        bind_step(scale_values, 2.0, call_count=10**6)(torch.ones(2**21))
    assert counts.capture_count == 0


def test_auto_compiles_only_a_long_job(monkeypatch):
    monkeypatch.setattr(acceleration, "get_total_memory", lambda device: 2**30)
    with count_compilations("eager") as counter:
        run_steps(Accelerator(CUDA, cuda_graph=False), 1, expected_count=1000)
        assert counter.frame_count == 0
        assert_eager_result(Accelerator(CUDA, cuda_graph=False), expected_count=10**6)
        assert counter.frame_count == 1


def test_step_with_random_streams_compiles():
    def draw_values(concentration, randomness):
        return randomness.fork().gamma(concentration), randomness.categorical(concentration)

    assert_step_compiles(draw_values, torch.ones(2, 3), make_randomness())


def test_compiled_step_does_not_rebuild_a_cached_constant():
    @cache
    def get_window():
        return torch.hann_window(3)

    operators = []

    def list_operators(graph, example_inputs):
        operators.extend(str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        return graph

    with count_compilations(list_operators), use_accelerator(Accelerator(CPU, compile=True)):
        actual = bind_step(lambda values: (values * get_window(), None), call_count=1)(WEIGHT)
    torch.testing.assert_close(actual, (WEIGHT * get_window(), None))
    assert operators == ["aten.mul.Tensor"]


def scale_mixed_lengths(accelerator, max_length):
    with use_accelerator(accelerator):
        for length in [*range(1, max_length + 1)] * 2:
            torch.testing.assert_close(
                bind_step(scale_values, 2.0, call_count=1)(torch.ones(length)), torch.full([length], 2.0)
            )


def test_captures_are_bounded(counts):
    scale_mixed_lengths(Accelerator(CPU, cuda_graph=True), 40)
    assert counts.capture_count == MAX_SETUP_COUNTS["cuda_graph"]


def test_compilations_are_bounded_and_independent_of_the_recompile_limit():
    with count_compilations("eager") as counter, torch._dynamo.config.patch(recompile_limit=1):
        scale_mixed_lengths(Accelerator(CPU, compile=True), 12)
        scale_mixed_lengths(Accelerator(CPU, compile=True), 12)  # a later job reuses the code
    assert counter.frame_count == MAX_SETUP_COUNTS["compile"]


def test_buffers_are_released_when_they_exceed_their_budget(counts, monkeypatch):
    monkeypatch.setattr(acceleration, "get_total_memory", lambda device: 0)
    scale_mixed_lengths(Accelerator(CPU, cuda_graph=True), 2)
    assert counts.capture_count == 4


@pytest.mark.parametrize(("has_triton", "reason"), [(False, "Triton"), (True, "a C compiler")])
def test_auto_falls_back_without_a_tool(auto_compiler, monkeypatch, tmp_path, caplog, has_triton, reason):
    monkeypatch.setattr(compilation, "find_spec", lambda name: has_triton or None)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    assert_eager_result(auto_compiler)
    assert_eager_result(auto_compiler, row_count=3)
    assert get_warnings(caplog) == [f"advance_state runs without compile: {reason} is not installed"]


def compile_with_error(graph, example_inputs):
    raise RuntimeError("unsupported architecture")


def compile_out_of_memory(graph, example_inputs):
    def run_graph(*inputs):
        raise torch.OutOfMemoryError("CUDA out of memory")

    return run_graph


def compile_incorrectly(graph, example_inputs):
    return lambda *inputs: [output + 1 if output.is_floating_point() else output for output in graph(*inputs)]


@pytest.mark.parametrize(
    ("backend", "reason"),
    [
        (compile_with_error, "unsupported architecture"),
        (compile_out_of_memory, "ran out of memory"),
        (compile_incorrectly, "output 0 of the compiled step differs"),
    ],
)
def test_auto_falls_back_if_compilation_fails(auto_compiler, caplog, backend, reason):
    with count_compilations(backend):
        assert_eager_result(auto_compiler)
        assert_eager_result(auto_compiler)
    assert [reason in message for message in get_warnings(caplog)] == [True]
    assert auto_compiler.setup_counts["compile"][advance_state] == 1


def test_auto_falls_back_at_the_recompile_limit(auto_compiler, caplog):
    with count_compilations("eager"), torch._dynamo.config.patch(recompile_limit=0):
        assert_eager_result(auto_compiler)
    assert len(get_warnings(caplog)) == 1


def test_gradient_mode_is_part_of_the_signature(auto_compiler):
    with count_compilations("eager") as counter, use_accelerator(auto_compiler):
        step = bind_step(scale_values, WEIGHT, call_count=2)
        step(torch.ones(3))
        with torch._dynamo.config.patch(recompile_limit=1), torch.no_grad():  # the gradient mode is guarded
            torch.testing.assert_close(step(torch.ones(3)), WEIGHT)
    assert counter.frame_count == 2


def capture_with_error(pool, function, device):
    function()
    raise RuntimeError("operation not permitted when stream is capturing")


def capture_out_of_memory(pool, function, device):
    raise torch.OutOfMemoryError("CUDA out of memory")


def capture_nothing(pool, function, device):
    return lambda: None, function()


@pytest.mark.parametrize(
    ("capture_graph", "reason"),
    [
        (capture_with_error, "not permitted"),
        (capture_out_of_memory, "ran out of memory"),
        (capture_nothing, "output 0 of the replayed step differs"),
    ],
)
def test_auto_falls_back_if_capture_fails(counts, monkeypatch, caplog, capture_graph, reason):
    monkeypatch.setattr(GraphPool, "capture_graph", capture_graph)
    accelerator = Accelerator(CPU)
    assert_eager_result(accelerator, expected_count=1000)
    assert_eager_result(accelerator, expected_count=1000)
    assert [reason in message for message in get_warnings(caplog)] == [True]
    assert accelerator.setup_counts["cuda_graph"][advance_state] == 1


def test_auto_falls_back_if_profiling_runs_out_of_memory(counts, caplog):
    with patch.object(acceleration, "profile_step", side_effect=torch.OutOfMemoryError()):
        assert_eager_result(Accelerator(CPU), expected_count=1000)
    assert get_warnings(caplog) == ["advance_state runs without cuda_graph: its set-up ran out of memory"]


@pytest.mark.parametrize(
    "function",
    [
        lambda values: values * values.sum().item(),
        lambda values: values[values > 0],
        lambda values: values * torch.tensor([1.0, 2.0, 3.0]),
        lambda values: values + 0 * torch.rand(3, generator=torch.Generator()),
    ],
    ids=["item", "mask", "upload", "generator"],
)
def test_step_that_cannot_be_captured_is_never_attempted(counts, function):
    with use_accelerator(Accelerator(CPU, cuda_graph=True)), pytest.raises(SetupError, match="set cuda_graph=auto"):
        bind_step(function, call_count=1)(WEIGHT)
    assert counts.capture_count == 0


def test_true_raises_if_compilation_fails():
    message = "compile=true failed for advance_state: .*unsupported architecture"
    with count_compilations(compile_with_error), pytest.raises(SetupError, match=message):
        run_steps(Accelerator(CPU, compile=True), 1)


def test_accelerator_is_local_to_its_thread():
    sizes = []
    with use_accelerator(Accelerator(CPU, compile=True)):
        thread = threading.Thread(target=lambda: sizes.extend(map(get_padded_size, (18, 17))))
        thread.start()
        thread.join()
    assert sizes == [18, 17]


@pytest.mark.cuda
@pytest.mark.parametrize("compile", [False, True])
def test_cuda_graph_matches_the_eager_step(compile):
    accelerator = Accelerator(CUDA, compile=compile, cuda_graph=True)
    random_state = torch.cuda.get_rng_state()
    for row_count in (2, 5, 2):
        expected = run_steps(None, 3, row_count, CUDA)
        torch.testing.assert_close(run_steps(accelerator, 3, row_count, CUDA), expected, rtol=1e-3, atol=1e-3)
    assert accelerator.setup_counts["cuda_graph"][advance_state] == 2
    assert torch.equal(torch.cuda.get_rng_state(), random_state)


@pytest.mark.cuda
def test_cuda_is_usable_after_an_invalidated_capture():
    def synchronize_device(values):
        torch.cuda.synchronize()  # not an operator, so only the capture detects it
        return values + 1

    with use_accelerator(Accelerator(CUDA, False, True)), pytest.raises(SetupError, match="cuda_graph=true failed"):
        bind_step(synchronize_device, call_count=1)(WEIGHT.cuda())
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(3, device=CUDA).isfinite().all()
    torch.cuda.empty_cache()
    assert_eager_result(Accelerator(CUDA, False, True), device=CUDA)
