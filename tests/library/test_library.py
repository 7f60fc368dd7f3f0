import json
import pickle
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save_file

import speechmc
from speechmc import Library
from speechmc.errors import LibraryError
from speechmc.library.storage import FORMAT_VERSION
from tests.helpers import FIXTURES, RATE, SPEAKER_NAMES, add_noise, compute_si_sdr_gain, load_speech


@pytest.fixture
def library_path(library_file, tmp_path):
    path = tmp_path / "library.safetensors"
    Library.load(library_file).save(path)
    return path


def test_library_round_trips_and_has_owner_only_permissions(library, library_path):
    for restored in (Library.load(library_path), pickle.loads(pickle.dumps(Library.load(library_path)))):
        assert restored.names == list(SPEAKER_NAMES)
        np.testing.assert_array_equal(restored["john"].speech(), library["john"].speech())
        np.testing.assert_equal(restored["john"].models, Library.load(library_path)["john"].models)
    assert stat.S_IMODE(library_path.stat().st_mode) == 0o600


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_released_format_supports_identify_and_separate(version):
    library = Library.load(FIXTURES / f"library-v{version}.safetensors")
    assert library.names == ["cori", "john"]
    assert speechmc.identify(add_noise(load_speech("john")), RATE, library).closest == "john"
    target = load_speech("cori", 0, 1)
    mixture = target + load_speech("john", 1, 1)
    separation = speechmc.separate(mixture, RATE, library, closed_set=True)
    assert compute_si_sdr_gain(separation.sources["cori"], mixture, target) > 3


@pytest.mark.parametrize("corrupt", [lambda data: b"", lambda data: data[:-9], lambda data: b"text" * 99])
def test_corrupt_library_raises_and_is_not_modified(library_path, corrupt):
    content = corrupt(library_path.read_bytes())
    library_path.write_bytes(content)
    with pytest.raises(LibraryError, match="damaged"), Library.editing(library_path):
        pass
    assert library_path.read_bytes() == content


def test_flipped_model_bit_fails_checksum(library_path):
    content = bytearray(library_path.read_bytes())
    data_offset = 8 + int.from_bytes(content[:8], "little")
    content[data_offset + 3] ^= 1
    library_path.write_bytes(content)
    with pytest.raises(LibraryError, match="checksum"):
        Library.load(library_path)


def test_duplicate_speaker_name_is_rejected(library_path):
    library_path.write_bytes(library_path.read_bytes().replace(rb"\"john\"", rb"\"cori\"", 1))
    with pytest.raises(LibraryError, match="lists the speaker 'cori' twice"):
        Library.load(library_path)


def test_removing_models_invalidates_cached_objects(library_path):
    library = Library.load(library_path)
    removed_key, *remaining_keys = library.get_cached("keys", None, library.get_model_keys)
    library.remove_models({removed_key})
    assert library.get_cached("keys", None, library.get_model_keys) == set(remaining_keys)


def test_newer_format_version_requires_upgrade(tmp_path):
    save_file({}, tmp_path / "new", {"speechmc": json.dumps({"version": FORMAT_VERSION + 1})})
    with pytest.raises(LibraryError, match="upgrade"):
        Library.load(tmp_path / "new")


def test_concurrent_writers_preserve_all_changes(library, library_path):
    def add_speaker(name):
        with Library.editing(library_path) as edited:
            edited[name] = library["john"]

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(add_speaker, "abcd"))
    assert set(Library.load(library_path).names) == {*SPEAKER_NAMES, *"abcd"}


@pytest.mark.parametrize(
    "fault_code",
    [
        "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10**5, 10**5))",
        "import os; os.fsync = lambda file: os.kill(os.getpid(), 9)",
    ],
    ids=["full disk", "kill"],
)
def test_failed_write_preserves_library(library_path, fault_code):
    original_bytes = library_path.read_bytes()
    code = f"import sys; from speechmc.cli.main import main; {fault_code}; sys.exit(main(sys.argv[1:]))"
    process = subprocess.run(
        [sys.executable, "-c", code, "speakers", "-l", library_path, "--remove", "john"], capture_output=True, text=True
    )
    assert process.returncode in (2, -9)
    assert "Traceback" not in process.stderr
    assert library_path.read_bytes() == original_bytes
    with Library.editing(library_path) as library:
        library.remove("john")
    assert Library.load(library_path).names == ["cori", "ljspeech"]
    assert not list(library_path.parent.glob("*.part"))


def test_names_match_across_unicode_normalization_forms(library):
    accented = Library()
    accented["Zoe\u0308"] = library["cori"]
    assert accented.index("Zo\u00eb") == 0
