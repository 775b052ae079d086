"""Access to a data-bin from `charnmt prepare` or from upstream `fairseq-preprocess`."""

import json
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from charnmt_plugin.data.external_tokenizer import ExternalTokenizerConfig
from charnmt_plugin.data.indexed_dataset import MMapIndexedDataset
from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.atomic_write import has_pending_files
from charnmt_plugin.fileio.text_reader import read_raw_lines
from charnmt_plugin.tokenization.lossless_bpe import LosslessBpe
from charnmt_plugin.tokenization.tokenizer import SPECIAL_TOKENS, Tokenizer
from charnmt_plugin.tokenization.vocabulary import Vocabulary, VocabularyPair, count_token_characters

FORMAT_VERSION = 2  # Version 2 stores external tokenizers. Other data-bins are still written as version 1.
MANIFEST_FILENAME = "charnmt.json"
TOKENIZERS_FILENAME = "tokenizers.msgpack"  # Not JSON, because a SentencePiece model is binary.


def read_dictionary(path: Path) -> list[str]:
    """Return the tokens of a fairseq dictionary file, indexed by token ID."""
    tokens = list(SPECIAL_TOKENS)
    for line_number, line in enumerate(read_raw_lines(path), 1):
        if not line.strip():
            continue
        token, _, count = line.rstrip().removesuffix(" #fairseq:overwrite").rpartition(" ")
        if not token or not count.removeprefix("-").isdigit():
            raise InputError(f"Line {line_number:,} of {path} is not a token and its count: {line!r}.")
        tokens.append(token)
    if tokens == SPECIAL_TOKENS:
        raise InputError(f"{path} is empty.")
    return tokens


def write_dictionary(directory: Path, language: str, tokens: list[str], counts: list[int] | None = None) -> None:
    entries = [f"{token} {count}\n" for token, count in zip(tokens, counts or [1] * len(tokens), strict=True)]
    (directory / f"dict.{language}.txt").write_text("".join(entries[len(SPECIAL_TOKENS) :]), encoding="utf-8")


def write_manifest(directory: Path, pair: VocabularyPair, token_counts: list[np.ndarray]) -> None:
    """Write the tokenizers and dictionaries of `pair`, which has every merge, with each side's token frequencies."""
    languages, tokenizer = [pair.source_lang, pair.target_lang], pair.source.tokenizer
    if tokenizer.is_external:
        manifest: dict[str, object] = {"format": FORMAT_VERSION, "languages": languages}
        (directory / TOKENIZERS_FILENAME).write_bytes(msgspec.msgpack.encode(pair.get_state()))
    else:
        manifest = {"format": 1, "languages": languages, "bpe": tokenizer.get_state()}
    (directory / MANIFEST_FILENAME).write_text(json.dumps(manifest, ensure_ascii=False, indent=1), encoding="utf-8")
    if pair.source.tokens == pair.target.tokens:
        token_counts = [token_counts[0] + token_counts[1]] * 2
    for language, vocabulary, counts in zip(languages, (pair.source, pair.target), token_counts, strict=True):
        write_dictionary(directory, language, vocabulary.tokens, counts.tolist())


def count_characters_per_line(lines: MMapIndexedDataset, vocabulary: Vocabulary) -> np.ndarray:
    tokenizer = vocabulary.tokenizer
    return (lines.sum_per_line(count_token_characters(tokenizer, tokenizer.data_bin_tokens)) - 1).clip(0)


class DataBin:
    def __init__(self, path: str | Path, source_lang: str | None = None, target_lang: str | None = None) -> None:
        self.path = Path(path)
        if not self.path.is_dir():
            raise InputError(f"There is no data-bin at {path}. Create one with `charnmt prepare`.")
        if has_pending_files(self.path):
            raise InputError(f"{path} is incomplete: `charnmt prepare` did not finish. Run it again.")
        self._tokenizers: dict[str, Tokenizer] = {}  # By language. An upstream data-bin stores none.
        if (self.path / MANIFEST_FILENAME).exists():
            directions = [self._read_manifest()]
            for language in directions[0]:
                self._validate_dictionary(language)
        else:
            names = sorted({index.name.split(".")[-3] for index in self.path.glob("*.*-*.*.idx")})
            directions = [name.split("-", 1) for name in names]
        self.languages = self._choose_direction(directions, source_lang, target_lang)

    @property
    def is_upstream(self) -> bool:
        return not self._tokenizers

    def read_tokens(self, language: str) -> list[str]:
        if self.is_upstream:
            return read_dictionary(self.path / f"dict.{language}.txt")
        return self._tokenizers[language].data_bin_tokens

    def build_tokenizers(self, external_config: ExternalTokenizerConfig = ExternalTokenizerConfig()) -> list[Tokenizer]:
        """Return the source and target tokenizers. An upstream data-bin needs `external_config`."""
        if self.is_upstream:
            return [
                external_config.build_tokenizer(
                    language, self.read_tokens(language), self.find_split("train", language), str(self.path)
                )
                for language in self.languages
            ]
        if external_config.file:
            flag = "--bpe-codes" if external_config.bpe_codes else "--sentencepiece-model"
            raise InputError(f"{self.path} comes from `charnmt prepare` and includes its merges. Remove {flag}.")
        return [self._tokenizers[language] for language in self.languages]

    def build_vocabulary_pair(self, tokenizers: list[Tokenizer], merges: list[int | None]) -> VocabularyPair:
        """Build the vocabularies at the source and target merge counts. None keeps every merge."""
        max_merges = tokenizers[0].merges
        counts = [max_merges if count is None else count for count in merges]
        if min(counts) < 0:
            raise InputError(f"--merges {min(counts)} is negative. Pass --merges 0 for characters.")
        if max(counts) > max_merges:
            remedy = "" if self.is_upstream else f" Run `charnmt prepare` again with --merges {max(counts)}."
            raise InputError(f"--merges {max(counts)} exceeds the {max_merges} merges in {self.path}.{remedy}")
        return VocabularyPair.from_merges(self.languages, tokenizers, counts)

    def find_split(self, split: str, language: str) -> MMapIndexedDataset | None:
        for direction in (self.languages, self.languages[::-1]):
            prefix = self.path / f"{split}.{'-'.join(direction)}.{language}"
            if Path(f"{prefix}.idx").exists():
                return MMapIndexedDataset(prefix)
        return None

    def open_split(self, split: str, language: str) -> MMapIndexedDataset:
        lines = self.find_split(split, language)
        if lines is None:
            raise InputError(f"{self.path} has no '{split}' split for {language}.")
        return lines

    def _read_manifest(self) -> list[str]:
        path = self.path / MANIFEST_FILENAME
        try:
            manifest = json.loads(path.read_bytes())
            if manifest["format"] <= FORMAT_VERSION:
                self._tokenizers = dict(zip(manifest["languages"], self._load_tokenizers(manifest), strict=True))
                return manifest["languages"]
        except InputError:
            raise
        except (ValueError, KeyError, TypeError, FileNotFoundError, msgspec.DecodeError):
            raise InputError(f"{path} is corrupt. Run `charnmt prepare` again.") from None
        raise InputError(f"{self.path} has format {manifest['format']}, newer than {FORMAT_VERSION}. Upgrade charnmt.")

    def _load_tokenizers(self, manifest: dict[str, Any]) -> list[Tokenizer]:
        if manifest["format"] == 1:
            return [LosslessBpe.from_state(manifest["bpe"])] * 2
        pair = VocabularyPair.from_state(msgspec.msgpack.decode((self.path / TOKENIZERS_FILENAME).read_bytes()))
        return [pair.source.tokenizer, pair.target.tokenizer]

    def _validate_dictionary(self, language: str) -> None:
        """Reject a dictionary that disagrees with the manifest, since the stored token IDs could follow either."""
        path = self.path / f"dict.{language}.txt"
        if path.exists() and read_dictionary(path) != self.read_tokens(language):
            raise InputError(
                f"{path} does not match {self.path / MANIFEST_FILENAME}: the directory mixes several data-bins. "
                "Run `charnmt prepare` again with --overwrite."
            )

    def _choose_direction(self, directions: list[list[str]], source: str | None, target: str | None) -> list[str]:
        if source and target and (self.path / f"dict.{source}.txt").exists() and self.is_upstream:
            directions = [[source, target]]  # File names are ambiguous when a language code has a hyphen.
        if not directions and any(self.path.glob("dict.*.txt")):
            raise InputError(f"{self.path} has only dictionaries, so the direction is unknown. Pass -s and -t.")
        if not directions:
            raise InputError(f"{self.path} is not a data-bin. Create one with `charnmt prepare`.")
        if len(directions) > 1 and not (source or target):
            raise InputError(f"{self.path} contains {' and '.join(map('-'.join, directions))}. Pass -s and -t.")
        for direction in [*directions, *(pair[::-1] for pair in directions)]:
            if source in (None, direction[0]) and target in (None, direction[1]):
                return direction
        raise InputError(
            f"{self.path} contains {'-'.join(directions[0])}, not {source or '*'}-{target or '*'}. Correct -s and -t."
        )
