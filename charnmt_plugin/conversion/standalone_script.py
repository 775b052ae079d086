"""Translate standard input with the exported model in this directory: python translate.py [BEAM] [--raw]

It needs the export's engine, regex, sentencex, and sentencepiece or subword-nmt, but not charnmt. It applies the same
document rules as charnmt, unless --raw is given, and disables the engine's length limits.
"""

import ctypes
import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import import_module
from itertools import count, islice
from pathlib import Path
from types import ModuleType
from typing import Any

SETTINGS_FILE_NAME = "charnmt-export.json"
RUNTIME_PACKAGE = "charnmt_runtime"  # The export's copy of charnmt's text-processing modules.
_MAX_BATCH_CHARACTERS = 2_000_000

Tokens = list[str]
# Takes a batch, the beam size and the maximum number of tokens. Returns each source's hypotheses, best first.
SearchFunction = Callable[[list[Tokens], int, int], list[list[Tokens]]]


def _import_runtime_module(directory: Path, name: str) -> ModuleType:
    if str(directory) not in sys.path:
        sys.path.append(str(directory))
    return import_module(f"{RUNTIME_PACKAGE}.{name}")


class ExportedModel:
    """A translator for a directory that `charnmt export` wrote."""

    def __init__(self, directory: str | Path, **engine_options: Any) -> None:
        """Load the model. `engine_options` are `ctranslate2.Translator`'s, or `device` and `half` for fairseq."""
        directory = Path(directory).resolve()
        settings = json.loads((directory / SETTINGS_FILE_NAME).read_text())
        import_runtime = partial(_import_runtime_module, directory)
        self._lengths = import_runtime("data.length_statistics").LengthStatistics.from_state(settings["lengths"])
        statistics = import_runtime("data.text_statistics").TextStatistics.from_state(settings["text_statistics"])
        rules = import_runtime("decoding.document_rules")
        document_rules = rules.DocumentRules(statistics, self._lengths, settings["languages"])
        self._segment_lines = lambda lines: rules.SegmentedLines(lines, document_rules)
        self._batch_lines = import_runtime("fileio.text_reader").batch_lines
        self._warn_about_truncation = import_runtime("decoding.truncation_warning").warn_about_truncation
        self._tokenize, self._detokenize = _load_tokenizers(directory, settings["separator"])
        if settings["engine"] == "fairseq":
            self._search = _load_fairseq_model(directory, **engine_options)
        else:
            self._search = _load_ctranslate2_model(directory, settings["unwritable"], **engine_options)
        self._worker_count = engine_options.get("inter_threads", 1)

    def translate(self, lines: list[str], beam: int = 5, batch_size: int = 16, *, raw: bool = False) -> list[str]:
        """Return one translation for each line, in order."""
        return [line for batch in self.translate_batches(lines, beam, batch_size, raw=raw) for line in batch]

    def translate_batches(
        self, lines: Iterable[str], beam: int = 5, batch_size: int = 16, *, raw: bool = False
    ) -> Iterator[list[str]]:
        """Yield the translations in order, one list for each batch of input."""
        for batch in self._batch_lines(lines, raw=raw, max_characters=_MAX_BATCH_CHARACTERS):
            if raw:
                translations, is_truncated = self._translate_raw(batch.lines, beam, batch_size)
            else:
                segmented = self._segment_lines(batch.lines)
                outputs = self._translate_segments(segmented.sources, beam, batch_size)
                translations, is_truncated = segmented.join_outputs(*outputs)
            self._warn_about_truncation(count(batch.first_line_number), is_truncated)
            yield translations

    def _translate_raw(self, lines: list[str], beam: int, batch_size: int) -> tuple[list[str], list[bool]]:
        segments = [self._lengths.split_line(line) for line in lines]
        sources = [segment for line in segments for segment in line]
        outputs, is_truncated = self._translate_segments(sources, beam, batch_size)
        texts, truncation_flags = iter(outputs), iter(is_truncated)
        translations = [" ".join(filter(None, islice(texts, len(line)))) for line in segments]
        return translations, [sum(islice(truncation_flags, len(line))) > 0 for line in segments]

    def _translate_segments(self, sources: list[str], beam: int, batch_size: int) -> tuple[list[str], list[bool]]:
        """Return each source's translation, and whether it is truncated."""
        sorted_indices = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
        texts, is_truncated = [""] * len(sources), [False] * len(sources)

        def translate_batch(start: int) -> None:
            indices = sorted_indices[start : start + batch_size]
            max_lengths = [self._lengths.get_max_output_length(len(sources[index]) + 2) for index in indices]
            results = self._search([self._tokenize(sources[index]) for index in indices], beam, max_lengths[0])
            for index, hypotheses, max_length in zip(indices, results, max_lengths, strict=True):
                texts[index], is_truncated[index] = self._select_hypothesis(hypotheses, max_length)

        with ThreadPoolExecutor(self._worker_count) as pool:
            list(pool.map(translate_batch, range(0, len(sorted_indices), batch_size)))
        return texts, is_truncated

    def _select_hypothesis(self, hypotheses: list[Tokens], max_length: int) -> tuple[str, bool]:
        """Return the best hypothesis that ends within `max_length` characters, or else the best one, truncated.

        The engines limit the token count, and a subword token has several characters.
        """
        for tokens in hypotheses:
            if len(tokens) < max_length and len(text := self._decode(tokens)) <= max_length:
                return text, False
        return self._decode(hypotheses[0])[:max_length].rstrip(), True

    def _decode(self, tokens: Tokens) -> str:
        return self._detokenize(tokens).replace("\n", " ").replace("\r", " ")


def _load_tokenizers(directory: Path, separator: str | None) -> tuple[Callable[[str], Tokens], Callable[[Tokens], str]]:
    """Return the source's tokenizer and the target's detokenizer. Only subword-nmt has a `separator`."""
    if separator is None:
        from sentencepiece import SentencePieceProcessor

        source, target = (
            SentencePieceProcessor(f"{directory}/{side}.sentencepiece.model") for side in ("source", "target")
        )
        return source.encode_as_pieces, target.decode_pieces
    from subword_nmt.apply_bpe import BPE

    with open(directory / "source.bpe.codes", encoding="utf-8") as codes:
        bpe = BPE(codes, separator=separator)
    return (
        lambda line: bpe.segment(line).split(),
        lambda tokens: (" ".join(tokens) + " ").replace(f"{separator} ", "").rstrip(),
    )


def _load_ctranslate2_model(directory: Path, suppressed_tokens: list[str], **options: object) -> SearchFunction:
    from ctranslate2 import Translator

    try:
        ctypes.CDLL("libcublas.so.12")  # Without it, CTranslate2 would still select a GPU, and then fail.
        device = "auto"
    except OSError:
        device = "cpu"
    translator = Translator(str(directory), **{"device": device, **options})
    search_options = {"max_input_length": 0, "suppress_sequences": [[token] for token in suppressed_tokens]}

    def search_batch(batch: list[Tokens], beam: int, max_length: int) -> list[list[Tokens]]:
        results = translator.translate_batch(
            batch, beam_size=beam, num_hypotheses=beam, max_decoding_length=max_length, **search_options
        )
        return [result.hypotheses for result in results]

    return search_batch


def _load_fairseq_model(directory: Path, device: str | None = None, half: bool = False) -> SearchFunction:
    import torch
    from fairseq.models.transformer import TransformerModel

    with torch.serialization.safe_globals([Namespace]):
        hub = TransformerModel.from_pretrained(str(directory))
    for layer in hub.models[0].encoder.layers:
        layer.can_use_fastpath = False  # The fast path crashes on padded batches with torch 2.
    hub = hub.to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    hub = hub.half() if half else hub

    def search_batch(batch: list[Tokens], beam: int, max_length: int) -> list[list[Tokens]]:
        results = hub.generate([hub.binarize(" ".join(tokens)) for tokens in batch], beam, max_len_b=max_length)
        return [
            [[hub.tgt_dict[token_id] for token_id in hypothesis["tokens"][:-1].tolist()] for hypothesis in hypotheses]
            for hypotheses in results
        ]

    return search_batch


def main() -> None:
    parser = ArgumentParser(description="Translate standard input with the exported model in this directory.")
    parser.add_argument("beam", nargs="?", type=int, default=5, help="the beam size (default: 5)")
    parser.add_argument("--raw", action="store_true", help="disable the document rules, such as sentence splitting")
    args = parser.parse_args()
    if args.beam < 1:
        parser.error(f"beam must be at least 1, but is {args.beam}.")
    directory = Path(__file__).resolve().parent
    errors = _import_runtime_module(directory, "errors")
    with errors.exit_on_output_error(), errors.exit_on_input_error():
        lines = _import_runtime_module(directory, "fileio.text_reader").read_input_lines("-")
        for translations in ExportedModel(directory).translate_batches(lines, args.beam, raw=args.raw):
            sys.stdout.buffer.write("".join(f"{line}\n" for line in translations).encode())
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
