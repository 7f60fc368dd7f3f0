"""The diarization timeline."""

import pytest

from speechmc import Turn
from speechmc.reporting.timeline import find_overlaps, plot_timeline

TURNS = [Turn(0, 6, "ana", 1.0), Turn(4, 8, "ben", 0.5), Turn(5, 7, "cy", 0.9), Turn(10, 12, "ana", 0.6)]


def test_overlaps_are_disjoint_and_cover_every_second_with_two_speakers():
    assert [overlap[:2] for overlap in find_overlaps(TURNS)] == [(4, 6), (6, 7)]


@pytest.mark.parametrize(("scale", "expected_overlap"), [(1, "0:03"), (100, "5:00")], ids=["turns", "binned"])
def test_timeline_shows_overlap_and_each_speakers_probability(scale, expected_overlap):
    turns = [turn._replace(start=scale * turn.start, end=scale * turn.end) for turn in TURNS]
    [axis] = plot_timeline(turns, "a.wav").axes
    assert [label.get_text() for label in axis.get_yticklabels()] == ["ana", "ben", "cy", "(overlap)"]
    *cells, overlap_time = [text.get_text() for text in axis.texts]
    assert cells[2::3] == ["probability", "0.90", "0.50", "0.90"]
    assert overlap_time == expected_overlap
    pale_height, solid_height = (
        max(patch.get_data().baseline - patch.get_data().values) for patch in axis.patches[2:4]
    )
    assert solid_height == pytest.approx(0.5 * pale_height)
