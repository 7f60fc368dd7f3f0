"""Both particle filters: their internals against reference implementations, and separation through the API."""

from itertools import product

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import speechmc
from speechmc import Adapted, PaperFilter, Settings
from speechmc.dsp import stft
from speechmc.engine.registry import make_filter
from speechmc.inference import lattice
from speechmc.inference.streams import RowRandomness
from speechmc.particles.adapted.beam import FactorialModel, get_pitch_pair_bonus
from speechmc.particles.adapted.filter import run_forward_pass
from speechmc.particles.adapted.observation import Observation
from speechmc.particles.adapted.proposal import Proposal, States
from speechmc.particles.adapted.speaker_model import EXCITATION_COUNT, STORED_NAMES, SpeakerModel
from speechmc.particles.adapted.state_tables import build_state_tables, load_filter_parameters
from speechmc.particles.adapted.training import make_model_spec
from tests.helpers import RATE, compute_si_sdr_gain, filter_audio, load_enrollment, load_speech, make_white_noise

CPU = torch.device("cpu")
PAIR = ("cori", "john")
SMALL_FILTERS = [Adapted(particles=36), PaperFilter(particles=32)]


@pytest.fixture(scope="module")
def tables(library):
    arrays = library.get_models(make_model_spec(Adapted()), CPU)
    model = SpeakerModel(*(torch.from_numpy(arrays[name][None, :2]) for name in STORED_NAMES))
    return build_state_tables(model, load_filter_parameters())


def compute_gains_db(result, sources):
    """Return the SI-SDR improvement of each speaker in PAIR."""
    return [compute_si_sdr_gain(result.sources[name], sum(sources), source) for name, source in zip(PAIR, sources)]


def enumerate_path_weights(tables, states, likelihoods):
    """Return unnormalized marginals (frame, state, state), summed over every pair of paths through `states`."""
    codeword = states.codeword[0, 0]
    pitch = states.pitch[0, 0]
    log_gain = states.log_gain[0].double()
    prior = (tables.log_prior[0, :, pitch, codeword] - log_gain**2 / 2).exp().numpy()
    gain_step = (log_gain[:, None] - log_gain[:, :, None]) / tables.gain_step[0, :, None]
    codeword_transition = tables.codeword_transition[0, :, codeword[:, None], codeword]
    pitch_transition = tables.pitch_transition[0, :, pitch[:, None], pitch]
    transition = (codeword_transition * pitch_transition * (1 + gain_step**2 / 3) ** -1.5).numpy()

    frame_indices = range(len(likelihoods))
    marginals = np.zeros_like(likelihoods)
    paths = product(range(len(codeword)), repeat=len(likelihoods))
    for first, second in product(paths, repeat=2):
        weight = np.prod(likelihoods[frame_indices, first, second] * prior[0, first] * prior[1, second])
        weight *= transition[0, first[:-1], first[1:]].prod() * transition[1, second[:-1], second[1:]].prod()
        marginals[frame_indices, first, second] += weight
    return marginals


def test_factored_inner_products_match_explicit_spectra(tables):
    generator = torch.Generator().manual_seed(0)
    codeword_count = tables.codeword_count
    band_count = tables.prototypes.shape[2]
    pitch = torch.tensor([[[3, 80, 139], [50, 51, 139]]])
    probes = torch.rand(1, 2, 4, band_count, generator=generator)
    band_weight = torch.rand(1, band_count, generator=generator)
    codeword = torch.arange(codeword_count).repeat(1, 2, 3)
    spectra = tables.pooled_codewords.compute_spectra(codeword, pitch.repeat_interleave(codeword_count, 2))
    spectra *= tables.codewords.magnitude_sum.take_along_dim(pitch[..., None], 2).flatten(2)[..., None]

    products, energy = tables.compute_inner_products(pitch, probes, band_weight)

    torch.testing.assert_close(products, probes @ spectra.mT, rtol=1e-4, atol=0)
    torch.testing.assert_close(energy, band_weight @ spectra.square().mT, rtol=1e-4, atol=0)


def test_forward_backward_is_exact_without_pruning(tables):
    generator = torch.Generator().manual_seed(0)
    state_count = 3
    frame_count = 4
    band_count = tables.codewords.envelopes.shape[3] // EXCITATION_COUNT

    def sample_positive(*shape):
        return torch.rand(shape, generator=generator) + 0.1

    all_states = States(
        codeword=torch.tensor([0, 1, 0]).expand(1, 2, -1),
        pitch=torch.tensor([60, 61, 63]).expand(1, 2, -1),
        log_gain=sample_positive(1, 2, state_count),
    )

    class ExhaustiveModel(FactorialModel):
        def propose_states(self, beam, observation, noise):
            return Proposal(all_states, torch.zeros_like(all_states.log_gain))

    tables = tables._replace(
        log_prior=sample_positive(*tables.log_prior.shape).log(),
        gain_mean=torch.zeros_like(tables.gain_mean),
        gain_precision=torch.ones_like(tables.gain_precision),
    )
    model = ExhaustiveModel(tables, 1e-6 * sample_positive(1, band_count), get_pitch_pair_bonus(CPU), state_count)
    template = Observation(**dict.fromkeys(Observation._fields))._replace(
        frame_weight=0.1 * sample_positive(1, 1), silence_bonus=sample_positive(1, 1)
    )
    observations = [
        template._replace(
            scale=sample_positive(1, band_count),
            observed=0.6 * sample_positive(1, band_count),
            envelope_projection=0.05 * sample_positive(1, 2, band_count),
        )
        for _ in range(frame_count)
    ]
    beams = run_forward_pass(model, observations, frame_count, None)

    log_likelihoods = torch.cat([model.compute_log_weights(observation, all_states) for observation in observations])
    marginals = enumerate_path_weights(tables, all_states, log_likelihoods.double().exp().numpy())
    evidence = marginals[0].sum()
    assert marginals.max() / evidence < 0.99  # a degenerate posterior would make the comparison trivial
    smoothed = lattice.smooth_lattice(beams.column, last_frame=torch.tensor([[frame_count - 1]]))
    np.testing.assert_allclose(smoothed[0], marginals / evidence, atol=1e-5)
    assert float(beams.log_evidence[0, -1]) == pytest.approx(np.log(evidence))

    unpadded = enumerate_path_weights(tables, all_states, log_likelihoods[:2].double().exp().numpy())
    smoothed = lattice.smooth_lattice(beams.column, last_frame=torch.tensor([[1]]))
    np.testing.assert_allclose(smoothed[0, :2], unpadded / unpadded[0].sum(), atol=1e-5)


@pytest.mark.parametrize("filter_settings", SMALL_FILTERS, ids=["adapted", "paper"])
def test_result_depends_on_row_key_but_not_on_batch_or_padding(library, filter_settings):
    particle_filter = make_filter(Settings(filter=filter_settings), library, CPU)
    short, long = (
        torch.from_numpy(20 * (load_speech("cori", 0, seconds) + load_speech("john", 1, seconds)))
        for seconds in (0.2, 0.6)
    )
    padded = F.pad(short, (0, len(long) - len(short)))

    def separate_rows(rows, keys):
        randomness = RowRandomness(0, torch.tensor(keys, dtype=torch.int32))
        with torch.inference_mode():
            return particle_filter.separate(torch.stack(rows), torch.tensor([[0, 1]] * len(rows)), randomness)

    alone = separate_rows([F.pad(short, (0, stft.WINDOW))], [7])
    batched = separate_rows([long, padded, padded], [1, 7, 8])

    last_frame = (len(short) - 1) // stft.HOP + 2
    for name in ("weights", "log_evidence", "codeword"):
        expected = alone.history[name][0, : last_frame + 1]
        torch.testing.assert_close(batched.history[name][1, : last_frame + 1], expected, rtol=1e-4, atol=1e-2)
    log_evidence = batched.history["log_evidence"]
    assert (log_evidence[1, last_frame:] == batched.log_evidence[1]).all()
    assert log_evidence[1, last_frame - 1] != batched.log_evidence[1]
    assert batched.log_evidence[2] != batched.log_evidence[1]


@pytest.mark.parametrize("filter_settings", SMALL_FILTERS, ids=["adapted", "paper"])
def test_history_has_weights_and_evidence_per_frame(library, filter_settings):
    mixture = load_speech("cori", 0, 0.5) + load_speech("john", 1, 0.5)
    settings = Settings(filter=filter_settings)

    history = speechmc.separate(mixture, RATE, library, speakers=PAIR, history=True, settings=settings).history

    frame_count = len(history["codeword"])
    assert history["weights"].shape == (frame_count, filter_settings.particles)
    assert history["log_evidence"].shape == (frame_count,)
    assert ("ancestors" in history) == isinstance(filter_settings, PaperFilter)
    np.testing.assert_allclose(history["weights"].sum(1), 1, rtol=1e-5)
    np.testing.assert_allclose(history["effective_particles"], 1 / np.square(history["weights"]).sum(1), rtol=1e-4)


def test_wide_beam_works_with_smallest_codebook():
    sources = [load_speech("cori", 0, 0.3), load_speech("john", 1, 0.3)]
    settings = Settings(filter=Adapted(particles=80**2, codewords=8))
    small_library = speechmc.enroll({name: load_enrollment(name, 3) for name in PAIR}, sample_rate=RATE)
    result = speechmc.separate(sum(sources), RATE, small_library, speakers=PAIR, history=True, settings=settings)
    assert result.history["weights"].shape[1] == 80**2
    assert np.isfinite(result.history["log_evidence"]).all()


@pytest.mark.parametrize(
    ("filter_settings", "min_gain_db"),
    [(Adapted(), 7), (PaperFilter(particles=256, pitch_centres="utterance"), 1)],
)
def test_filters_improve_si_sdr_and_outputs_sum_to_mixture(library, filter_settings, min_gain_db):
    source_pairs = [[load_speech("cori", index, 1.5), load_speech("john", index + 1, 1.5)] for index in range(6)]
    mixtures = [sum(sources) for sources in source_pairs]
    settings = Settings(filter=filter_settings)

    results = speechmc.separate(mixtures, RATE, library, speakers=PAIR, history=True, settings=settings)

    assert np.mean([compute_gains_db(result, sources) for result, sources in zip(results, source_pairs)]) > min_gain_db
    result = results[1]
    np.testing.assert_allclose(sum(result.sources.values()) + result.residual, mixtures[1], atol=1e-6)
    effective_particles = result.history["effective_particles"]
    assert 1 - 1e-3 <= effective_particles.min() < effective_particles.max() <= filter_settings.particles + 1
    cori_pitch_hz, john_pitch_hz = np.nanmedian(result.history["pitch_hz"], 0)
    assert cori_pitch_hz > 1.3 * john_pitch_hz


def test_paper_filter_separates_up_to_a_permutation_per_segment(library):
    sources = np.array([[load_speech("cori", index), load_speech("john", index + 1)] for index in range(3)])
    settings = Settings(filter=PaperFilter(particles=256))
    results = speechmc.separate(list(sources.sum(1)), RATE, library, speakers=PAIR, settings=settings)
    estimates = np.array([[result.sources[name] for name in PAIR] for result in results])

    def compute_segment_errors(estimate):
        return np.square(estimate - sources).reshape(3, 2, 16, -1).sum((1, 3))

    equal_split_error = compute_segment_errors(sources.mean(1, keepdims=True)).sum()
    best_errors = np.minimum(compute_segment_errors(estimates), compute_segment_errors(estimates[:, ::-1]))
    assert best_errors.sum() < 0.7 * equal_split_error


@pytest.mark.parametrize("ratio_db", [-12, 12])
def test_both_sources_improve_at_unequal_levels(library, ratio_db):
    sources = [load_speech("cori", 0, 1.5) * 10 ** (ratio_db / 20), load_speech("john", 1, 1.5)]
    result = speechmc.separate(sum(sources), RATE, library, speakers=PAIR)
    assert min(compute_gains_db(result, sources)) > 2


@pytest.mark.parametrize("slope", [-0.5, 0.0, 0.5])
def test_residual_contains_coloured_noise(library, slope):
    noise = filter_audio(make_white_noise(24_000), lambda frequency_hz: frequency_hz**slope)
    noise *= 0.03 / noise.std()
    mixture = load_speech("cori", 0, 1.5) + load_speech("john", 1, 1.5) + noise
    result = speechmc.separate(mixture, RATE, library, speakers=PAIR)
    assert result.residual @ noise / (noise @ noise) > 0.5


def test_speaker_pair_is_identified(library):
    pairs = [("cori", "john"), ("cori", "ljspeech"), ("john", "ljspeech")]
    mixtures = [load_speech(first, 2, 1.5) + load_speech(second, 3, 1.5) for first, second in pairs]
    settings = Settings(filter=Adapted(particles=16))
    results = speechmc.separate(mixtures, RATE, library, closed_set=True, settings=settings)
    assert [result.speakers for result in results] == pairs


@pytest.mark.parametrize(
    ("speakers", "message"), [(("cori", "jon"), "did you mean 'john'"), (("cori", "cori"), "different speakers")]
)
def test_invalid_speaker_names_are_rejected(library, speakers, message):
    with pytest.raises(speechmc.SpeechMCError, match=message):
        speechmc.separate(load_speech("cori"), RATE, library, speakers=speakers)


def test_single_speaker_library_assigns_second_source_to_unknown_speaker(library):
    target = load_speech("cori", 0, 2.5)
    mixture = target + load_speech("john", 1, 2.5)
    single_speaker_library = speechmc.Library({"cori": library["cori"]})
    result = speechmc.separate(mixture, RATE, single_speaker_library, speakers=["cori"], count=2)
    assert result.speakers == ("cori", "guest-1")
    assert compute_si_sdr_gain(result.sources["cori"], mixture, target) > 5
