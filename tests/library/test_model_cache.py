import pickle
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import speechmc
from speechmc import Library
from speechmc.errors import SetupError
from speechmc.library import ModelSpec, Speaker
from speechmc.library.model_cache import CACHE_DIRECTORY_VARIABLE
from speechmc.speakers import profiles
from tests.helpers import FIXTURES, RATE, load_speech

CPU = torch.device("cpu")


class LengthModel:
    """A model that is the length of the speech. It counts the speakers that it is fitted to."""

    def __init__(self):
        self.fitted_lengths = []

    def fit_speakers(self, waveforms):
        self.fitted_lengths.extend(map(len, waveforms))
        return [{"length": np.array([len(waveform)])} for waveform in waveforms]

    def get_lengths(self, library, key="length-1"):
        return library.get_models(ModelSpec(key, self.fit_speakers), CPU)["length"][:, 0].tolist()


def make_speaker(length):
    return Speaker.from_speech(np.random.default_rng(length).standard_normal(length, np.float32), [])


@pytest.fixture(autouse=True)
def cache_directory(monkeypatch, tmp_path):
    monkeypatch.setenv(CACHE_DIRECTORY_VARIABLE, str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def library_path(tmp_path):
    path = tmp_path / "libraries" / "voices.safetensors"
    Library({"ana": make_speaker(100), "ben": make_speaker(200)}).save(path)
    return path


@pytest.fixture
def model():
    return LengthModel()


def test_missing_model_is_fitted_once_and_nothing_is_written_beside_the_library(library_path, model, cache_directory):
    original_files = {path: path.read_bytes() for path in library_path.parent.iterdir()}
    for key in ("length-1", "length-2", "length-1", "length-2"):
        assert model.get_lengths(Library.load(library_path), key) == [100, 200]
    assert model.fitted_lengths == [100, 200] * 2
    assert {path: path.read_bytes() for path in library_path.parent.iterdir()} == original_files
    (cache_path,) = cache_directory.glob("*.safetensors")
    assert stat.S_IMODE(cache_path.stat().st_mode) == 0o600


def test_only_requested_models_are_restored(library_path, model):
    """Otherwise an encoder that was used once would count as the library's."""
    model.get_lengths(Library.load(library_path), "encoder-wespeaker")
    library = Library.load(library_path)
    model.get_lengths(library)
    assert library.get_model_keys() == {"length-1"}


def test_concurrent_readers_fit_once(library_path, model):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: model.get_lengths(Library.load(library_path)), range(4)))
    assert results == [[100, 200]] * 4
    assert model.fitted_lengths == [100, 200]


def test_replaced_file_does_not_get_stale_models(library_path, model, tmp_path):
    model.get_lengths(Library.load(library_path))
    Library({"ana": make_speaker(300), "cy": make_speaker(200)}).save(tmp_path / "other")
    shutil.copy(tmp_path / "other", library_path)
    assert model.get_lengths(Library.load(library_path)) == [300, 200]
    assert model.fitted_lengths == [100, 200, 300]


def test_unsaved_speaker_is_not_cached(library_path, model):
    for _ in range(2):
        library = pickle.loads(pickle.dumps(Library.load(library_path)))
        library["ben"] = make_speaker(300)
        assert model.get_lengths(library) == [100, 300]
    assert model.fitted_lengths == [100, 300, 300]


def test_editing_moves_cached_models_into_the_library(library_path, model, cache_directory):
    model.get_lengths(Library.load(library_path))
    with Library.editing(library_path) as library:
        library.remove("ben")
        model.get_lengths(library)
    assert model.fitted_lengths == [100, 200]
    assert Library.load(library_path).get_model_keys() == {"length-1"}
    assert not list(cache_directory.glob("*.safetensors"))


def test_damaged_cache_is_rebuilt(library_path, model, cache_directory):
    model.get_lengths(Library.load(library_path))
    (cache_path,) = cache_directory.glob("*.safetensors")
    cache_path.write_bytes(cache_path.read_bytes()[:-1] + b"\xff")
    for _ in range(2):
        assert model.get_lengths(Library.load(library_path)) == [100, 200]
    assert model.fitted_lengths == [100, 200] * 2


def test_unwritable_cache_warns_once(library_path, model, cache_directory, caplog):
    cache_directory.touch()
    library = Library.load(library_path)
    assert model.get_lengths(library, "length-1") == model.get_lengths(library, "length-2") == [100, 200]
    (record,) = caplog.records
    assert CACHE_DIRECTORY_VARIABLE in record.getMessage()


def test_old_library_gives_the_same_result_from_the_cache(monkeypatch):
    path = FIXTURES / "library-v1.safetensors"
    assert profiles.make_model_spec().key not in Library.load(path).get_model_keys()
    clip = load_speech("john", seconds=1)
    expected = speechmc.identify(clip, RATE, Library.load(path))
    monkeypatch.setattr(Speaker, "speech", lambda _: pytest.fail("the speech was decoded for a refit"))
    assert speechmc.identify(clip, RATE, Library.load(path)).posterior == expected.posterior


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), MemoryError()])
def test_out_of_memory_in_fitting_gives_one_line_and_keeps_the_library(command, monkeypatch, library_path, error):
    def exhaust_memory(*_):
        raise error

    monkeypatch.setattr(profiles, "split_into_segments", exhaust_memory)
    original_bytes = library_path.read_bytes()
    status, _, stderr = command(
        "enroll", FIXTURES / "sweep-v2/corpus/enroll/john", "--name", "john", "-l", library_path
    )
    assert status == 2
    (line,) = stderr.splitlines()
    assert "fitting the speaker models" in line
    assert "out of memory" in line
    assert library_path.read_bytes() == original_bytes
    with pytest.raises(SetupError, match="out of memory"):
        speechmc.identify(load_speech("john"), RATE, Library.load(FIXTURES / "library-v1.safetensors"))
