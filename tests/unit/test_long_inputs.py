"""Splitting a line that is longer than the training data's into segments."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from charnmt_plugin.data.length_statistics import LengthStatistics


@pytest.mark.parametrize(
    "sentences",
    [
        ["Mr. Smith met J. Doe at 3. Avenue, e.g. Here.", "“Did he go there?”", "He did!", "4 more came."],
        ["Он пришёл домой поздно вечером.", "Она уже спала в своей комнате."],
    ],
)
def test_only_long_lines_are_split_at_sentence_boundaries(sentences):
    line = " ".join(sentences)
    assert LengthStatistics(50, 50).split_line(line) == sentences
    assert LengthStatistics(500, 500).split_line(line) == [line]


def test_chinese_is_split_without_spaces():
    assert LengthStatistics(8, 8).split_line("他说：“来了。”她走了！好。") == ["他说：“来了。”", "她走了！", "好。"]


@given(st.text("aB é\u0301,.!猫。", max_size=300), st.integers(1, 40))
def test_splitting_removes_only_spaces_and_bounds_the_segment_length(line, max_length):
    segments = LengthStatistics(max_length, max_length).split_line(line)
    assert "".join(segments).replace(" ", "") == line.replace(" ", "")
    assert all(0 < len(segment) <= 1.25 * max_length for segment in segments)
