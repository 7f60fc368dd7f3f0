"""Speaker tables, RTTM and file names."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from speechmc.errors import SettingsError
from speechmc.pipeline.file_names import sanitize_file_name
from speechmc.pipeline.inputs import Input
from speechmc.pipeline.rttm import RttmSegment, format_rttm, read_rttm
from speechmc.pipeline.speaker_tables import read_pairs, read_priors

INPUTS = [Input(name, Path("/calls", name)) for name in ("day/a.wav", "day/b.wav", "night/b.wav")]


@pytest.mark.parametrize(
    "text",
    [
        "file,speaker,probability\nday/a.wav,cori,0.25\n",
        "\ufefffile;speaker;probability\r\nday\\a.wav;cori;0,25\r\n;;\r\n",
        'My calls\n\n"Probability ", Speaker,File,note\n25%, cori ,a.wav,x\n0.5,john,elsewhere.wav\n',
        "file\tspeaker\tprobability\n/calls/day/a.wav\tcori\t2.5E-01",
    ],
)
def test_read_priors_accepts_spreadsheet_dialects(library, tmp_path, text):
    (tmp_path / "p.csv").write_text(text, "utf-8", newline="")
    assert read_priors(tmp_path / "p.csv", INPUTS, library, print) == {"day/a.wav": {"cori": 0.25}}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("a.wav,cori,25", "line 2: the probability '25'"),
        ("a.wav,cori,0,25", "more cells than columns"),
        ("a.wav,corri,0.2", "line 2: no speaker named 'corri'"),
        ("a.wav,,0.2", "speaker is empty"),
        ("b.wav,cori,0.2", "could be day/b.wav or night/b.wav"),
        ("a.wav,cori,0.2\na.wav,cori,0.3", "line 3: cori already"),
        ("z.wav,cori,0.2", "names none of the inputs"),
    ],
)
def test_read_priors_rejects_invalid_rows(library, tmp_path, rows, message):
    (tmp_path / "p.csv").write_text(f"file,speaker,probability\n{rows}\n")
    with pytest.raises(SettingsError, match=message):
        read_priors(tmp_path / "p.csv", INPUTS, library, print)


def test_unmatched_row_is_reported_in_a_warning(library, tmp_path):
    (tmp_path / "p.csv").write_text("file,speaker_a,speaker_b\na.wav,john,cori\nabsent.wav,john,cori\n")
    warnings = []
    assert list(read_pairs(tmp_path / "p.csv", INPUTS, library, warnings.append)) == ["day/a.wav"]
    assert warnings == [f"{tmp_path / 'p.csv'}: warning: no input matches absent.wav (line 3)"]


def test_no_break_space_matches_a_space_in_a_file_name(library, tmp_path):
    (tmp_path / "p.csv").write_text("file,speaker_a,speaker_b\nmy\xa0call.wav,john,cori\n", "utf-8")
    inputs = [Input("my call.wav", Path("/my call.wav"))]
    assert read_pairs(tmp_path / "p.csv", inputs, library, print) == {"my call.wav": ("john", "cori")}


def test_read_pairs_normalizes_the_header(library, tmp_path):
    (tmp_path / "p.csv").write_text("File;Speaker A;Speaker B\nnight/b.wav;john;cori\n")
    assert read_pairs(tmp_path / "p.csv", INPUTS, library, print) == {"night/b.wav": ("john", "cori")}


@given(st.text(min_size=1, max_size=400))
def test_sanitized_name_is_one_non_hidden_path_component(name):
    stem = sanitize_file_name(name)
    assert Path(stem).name == stem
    assert not stem.startswith(".")
    assert len(stem.encode()) < 240


@pytest.mark.parametrize("name", ["Ana María", "100%20", "<NA>", "a\nb", '"Doc"', "a\ufeffb", None])
def test_rttm_round_trip_preserves_speaker_names(tmp_path, name):
    segments = [RttmSegment(file="my call", start=0.5, end=2.25, speaker=name)]
    (tmp_path / "a.rttm").write_text(format_rttm(segments), "utf-8")
    assert read_rttm(tmp_path / "a.rttm") == segments
