"""Damaged journals."""

import pytest

from speechmc.pipeline.journal import Journal

DAMAGED_LINES = {
    "truncated": lambda line: line[:-3],
    "zeroed": lambda line: bytes(4095),
    "not_utf8": lambda line: b"\xff\xfe" + line,
    "changed_digit": lambda line: line.replace(b'"index": 1', b'"index": 7'),
    "number": lambda line: b"12",
    "other_object": lambda line: b'{"other": 1}',
}


def read_indices(journal):
    return [journal.read_record(location)["index"] for location, _ in journal.read_new_records()]


@pytest.mark.parametrize("damage", DAMAGED_LINES)
def test_only_the_damaged_record_is_skipped(tmp_path, damage):
    path = tmp_path / "0.jsonl"
    journal = Journal(tmp_path, required_keys={"index"})
    journal.append_record({"index": 0})
    journal.append_record({"index": 1})
    intact_lines, _, last_line = path.read_bytes().rpartition(b"\n")
    path.write_bytes(intact_lines + b"\n" + DAMAGED_LINES[damage](last_line))
    journal.append_record({"index": 2})
    assert read_indices(journal) == [0, 2]
    assert journal.damaged_paths == {path}


def test_record_followed_by_zeros_is_read(tmp_path):
    journal = Journal(tmp_path)
    journal.append_record({"index": 0})
    with (tmp_path / "0.jsonl").open("ab") as stream:
        stream.write(bytes(100))
    assert [record for _, record in journal.read_new_records()] == [{"index": 0}]
    journal.append_record({"index": 1})
    assert read_indices(journal) == [1]
