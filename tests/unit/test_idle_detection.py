"""Reading lines from a pipe, with idle markers."""

import os
import re
import threading

from hypothesis import given
from hypothesis import strategies as st

from charnmt_plugin.fileio.idle_detection import IdleMarker, read_lines_until_idle


@given(st.lists(st.binary(min_size=1, max_size=9).map(lambda block: block.replace(b"\x01", b"\n")), max_size=9))
def test_pipe_reader_output_is_independent_of_write_boundaries(blocks):
    read_descriptor, write_descriptor = os.pipe()

    def write_blocks():
        for block in blocks:
            os.write(write_descriptor, block)
        os.close(write_descriptor)

    threading.Thread(target=write_blocks).start()
    with open(read_descriptor, "rb") as file:
        actual = [line for line in read_lines_until_idle(file, 100) if not isinstance(line, IdleMarker)]
    assert actual == re.findall(rb"[^\n]*\n|[^\n]+", b"".join(blocks))


def test_pipe_reader_yields_an_idle_marker_only_after_all_complete_lines():
    read_descriptor, write_descriptor = os.pipe()
    with open(read_descriptor, "rb") as file, open(write_descriptor, "wb", buffering=0) as writer:
        writer.write(b"a\n" * 100 + b"partial")
        items = read_lines_until_idle(file, 100)
        assert [next(items) for _ in range(100)] == [b"a\n"] * 100
        assert isinstance(next(items), IdleMarker)
        writer.write(b" line\n")
        assert next(items) == b"partial line\n"
