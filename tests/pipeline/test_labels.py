"""RTTM and Audacity labels, as users edit them."""

import pytest

from speechmc.errors import SettingsError
from speechmc.pipeline.labels import read_labels
from speechmc.pipeline.rttm import RttmSegment

RTTM_PREFIX = "SPEAKER m 1 0.5 2 <NA> <NA> "
RTTM_LINE = RTTM_PREFIX + "ana 0.9 <NA>"
AUDACITY_LINE = "0.5\t2.5\tana"


@pytest.fixture
def read_text_as_labels(tmp_path):
    def read_written_labels(text, enrolled_names=(), suffix=".txt"):
        path = tmp_path / f"labels{suffix}"
        path.write_text(text, "utf-8", newline="")
        return read_labels(path, "m", enrolled_names)

    return read_written_labels


@pytest.mark.parametrize(
    ("text", "expected_name"),
    [
        (RTTM_PREFIX + "Ana Lee 0.912 <NA>", "Ana Lee"),
        (RTTM_PREFIX + "Ana de la Cruz <NA> <NA>", "Ana de la Cruz"),
        (RTTM_PREFIX + "Ana Lee <NA>", "Ana Lee"),
        (RTTM_PREFIX + "Ana Lee", "Ana Lee"),
        (RTTM_PREFIX + '"Ana Lee" 1 <NA>', "Ana Lee"),
        (RTTM_PREFIX + "Speaker 2 <NA> <NA>", "Speaker 2"),
        (RTTM_PREFIX + '"Speaker 1" <NA>', "Speaker 1"),
        (RTTM_PREFIX + "ana 1.000", "ana"),
        (RTTM_PREFIX + "spk0 1 <NA>", "spk0"),
        (RTTM_PREFIX + "1 <NA>", "1"),
        (RTTM_PREFIX + "1.01 <NA> <NA>", "1.01"),
        (RTTM_PREFIX + "19", "19"),
        (
            ";; comment\nSPKR-INFO m 1 <NA> <NA> <NA> unknown ana <NA>\n" + RTTM_LINE.lower().replace("<na>", "<NA>"),
            "ana",
        ),
        ("0,5\t2,5\t Ana Lee \r\n\\\t100\t200\r\n", "Ana Lee"),
        ('0.5\t2.5\t"Ana Lee"', "Ana Lee"),
        ("0.5\t2.5\tJose\u0301", "Jos\u00e9"),
        ("0.5\t2.5\t\n", None),
    ],
)
def test_edited_label_is_read_as_meant(read_text_as_labels, text, expected_name):
    assert read_text_as_labels(text) == [RttmSegment(file="m", start=0.5, end=2.5, speaker=expected_name)]


@pytest.mark.parametrize("line", [RTTM_LINE, AUDACITY_LINE])
@pytest.mark.parametrize("terminator", ["\r\n", ""])
def test_concatenated_files_with_byte_order_marks_lose_no_line(read_text_as_labels, line, terminator):
    assert read_text_as_labels(3 * f"\ufeff{line}{terminator}") == 3 * [RttmSegment("m", 0.5, 2.5, "ana")]


@pytest.mark.parametrize(
    ("first_line", "invalid_line", "message"),
    [
        (RTTM_LINE, RTTM_LINE[1:], "starts with 'PEAKER'"),
        (RTTM_LINE, "SPEAKER m 1 0.5 2 ana", "only 6 fields"),
        (RTTM_LINE, "SPEAKER m 1 0.5 2 <NA> ana 0.9 <NA>", "missing before 'ana'"),
        (RTTM_LINE, RTTM_LINE.replace(" m ", " my meeting "), "missing before|extra fields"),
        (RTTM_LINE, RTTM_LINE + RTTM_LINE, "extra fields"),
        (RTTM_LINE, RTTM_LINE.replace("0.5", "0:05"), "'0:05' is not"),
        (RTTM_LINE, RTTM_PREFIX + "Speaker 2 <NA>", "2 is not a confidence"),
        (RTTM_LINE, RTTM_PREFIX + "Speaker 1 <NA>", "1 may be the confidence or part of the name"),
        (RTTM_LINE, RTTM_PREFIX + "0.930 <NA>", "name is missing before the confidence 0.930"),
        (RTTM_LINE, RTTM_PREFIX + "Ana", "'Ana' differs only in case or spacing from 'ana' on line 1"),
        (AUDACITY_LINE, "3\t4\tANA", "'ANA' differs only in case or spacing from 'ana' on line 1"),
        (AUDACITY_LINE, "3 4 ana", "field count is 1"),
        (AUDACITY_LINE, "4\t3\tana", "precedes the start"),
        (AUDACITY_LINE, "3\t4\tana\0", "control character"),
    ],
)
def test_invalid_line_is_rejected_with_its_number(read_text_as_labels, first_line, invalid_line, message):
    with pytest.raises(SettingsError, match=f"line 3: .*({message})"):
        read_text_as_labels(f"{first_line}\n\n{invalid_line}\n")


def test_names_are_compared_with_the_library(read_text_as_labels):
    with pytest.raises(SettingsError, match=r"line 1: 'ana' differs .* from 'Ana' in the library"):
        read_text_as_labels(AUDACITY_LINE, ["Ana"])
    segments = read_text_as_labels(f"{AUDACITY_LINE}\n3\t4\tAna", ["ana", "Ana"])
    assert [segment.speaker for segment in segments] == ["ana", "Ana"]


@pytest.mark.parametrize("suffix", [".txt", ".rttm"])
def test_empty_file_is_rejected(read_text_as_labels, suffix):
    with pytest.raises(SettingsError, match=rf"labels\{suffix} has no labels$"):
        read_text_as_labels("\n", suffix=suffix)
