"""fairseq's `mmap` dataset format, read and written without importing torch.

PREFIX.bin contains the concatenated token IDs of all lines. PREFIX.idx contains a header, each line's length (int32)
and each line's byte offset (int64).
"""

import struct
from array import array
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from charnmt_plugin.errors import InputError
from charnmt_plugin.tokenization.tokenizer import EOS

_HEADER = struct.Struct("<9sQBQ")  # Magic, version, dtype code, line count.
_MAGIC = b"MMIDIDX\0\0"
_DTYPE_BY_CODE = {1: "u1", 2: "i1", 3: "i2", 4: "i4", 5: "i8", 8: "u2", 9: "u4", 10: "u8"}
_LINE_CHUNK_SIZE = 100_000


class MMapIndexedDataset:
    def __init__(self, prefix: Path) -> None:
        self.prefix = prefix
        try:
            with open(f"{prefix}.idx", "rb") as index_file:
                magic, _, type_code, line_count = _HEADER.unpack(index_file.read(_HEADER.size))
                if magic != _MAGIC:
                    raise ValueError("it is not in fairseq's default format, --dataset-impl mmap")
                sizes = np.fromfile(index_file, np.int32, line_count)
            self.ids = np.asarray(np.memmap(f"{prefix}.bin", _DTYPE_BY_CODE[type_code], "r"))
            self.starts = np.concatenate([[0], sizes.cumsum(dtype=np.int64)])
            if len(sizes) != line_count or self.starts[-1] != len(self.ids):
                raise ValueError("its .idx and .bin files disagree")
        except (OSError, ValueError, KeyError, struct.error) as error:
            raise InputError(f"Cannot read {prefix}: {error}. Prepare the data-bin again.") from None

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        # Data loader workers memory-map the file again instead of copying it.
        return MMapIndexedDataset, (self.prefix,)

    def __len__(self) -> int:
        return len(self.starts) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        return self.ids[self.starts[index] : self.starts[index + 1]]

    def sum_per_line(self, value_by_id: np.ndarray) -> np.ndarray:
        """Return the sum of `value_by_id[token_id]` over each line."""
        chunks = self._iterate_chunks(len(value_by_id))
        return np.concatenate([np.add.reduceat(value_by_id[token_ids], starts) for token_ids, starts in chunks])

    def count_ids(self, vocab_size: int) -> np.ndarray:
        """Return the frequency of each token ID."""
        return np.sum(
            [np.bincount(token_ids, minlength=vocab_size) for token_ids, _ in self._iterate_chunks(vocab_size)], axis=0
        )

    def _iterate_chunks(self, vocab_size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield chunks that fit in memory: their token IDs, and each line's offset in them."""
        for first_index in range(0, len(self), _LINE_CHUNK_SIZE):
            starts = self.starts[first_index : first_index + _LINE_CHUNK_SIZE + 1]
            token_ids = self.ids[starts[0] : starts[-1]]
            if token_ids.max() >= vocab_size:
                raise InputError(
                    f"{self.prefix} has token ID {token_ids.max()}, but its dictionary has {vocab_size} tokens. "
                    "Prepare the data-bin again."
                )
            yield token_ids, starts[:-1] - starts[0]


class MMapIndexedDatasetWriter:
    def __init__(self, prefix: Path, vocab_size: int) -> None:
        self._prefix = prefix
        self._type_code = 8 if vocab_size <= 2**16 else 9
        self._dtype = np.dtype(_DTYPE_BY_CODE[self._type_code])
        self._sizes = array("i")
        self.counts = np.zeros(vocab_size, np.int64)

    def append(self, lines: Sequence[list[int]]) -> None:
        """Append lines of token IDs, each followed by EOS."""
        self.append_encoded([np.array([*line, EOS]) for line in lines])

    def append_encoded(self, lines: Sequence[np.ndarray]) -> None:
        """Append lines of token IDs that already end in EOS."""
        token_ids = np.concatenate(lines)
        with open(f"{self._prefix}.bin", "ab") as file:
            file.write(token_ids.astype(self._dtype).tobytes())
        self._sizes.extend(map(len, lines))
        self.counts += np.bincount(token_ids, minlength=len(self.counts))

    def finish(self) -> None:
        """Write the index file."""
        sizes = np.array(self._sizes, np.int32)
        offsets = (sizes.cumsum(dtype=np.int64) - sizes) * self._dtype.itemsize
        header = _HEADER.pack(_MAGIC, 1, self._type_code, len(sizes))
        Path(f"{self._prefix}.idx").write_bytes(header + sizes.tobytes() + offsets.tobytes())
