"""Translate raw text line by line."""

import atexit
import gc
import json
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from charnmt_plugin.cli.arguments import add_search_arguments, parse_search_options
from charnmt_plugin.cli.printing import print_json
from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.progress import track_progress
from charnmt_plugin.search.options import SearchOptions, build_sampling_options

if TYPE_CHECKING:
    from charnmt_plugin.decoding.translations import Translation

_STREAM_PREFIXES = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")
_MODEL_SIGNATURES = (b"PK\x03\x04", b"\x80\x02")  # A zip archive, and the pickle of torch before 1.6.
_GC_THRESHOLD = 200_000  # Allocations between two garbage collections.


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a checkpoint or model directory, or several for an ensemble")
    add("-i", "--input", default="-", metavar="FILE", help="plain or compressed (default: standard input)")
    add("-o", "--output", default="-", metavar="FILE", help="default: standard output")
    add_search_arguments(parser)
    add("--nbest", type=int, default=1, metavar="N", help="translations per line, at most --beam (default: 1)")
    add(
        "--format",
        choices=["text", "jsonl"],
        help="text: N lines per input line; jsonl: one object with scores (default: jsonl if --nbest is above 1)",
    )
    add("--sampling", action="store_true", help="draw --nbest samples per line instead of searching")
    add("--sampling-topk", type=int, metavar="K", help="sample from the K most probable tokens")
    add("--sampling-topp", type=float, metavar="P", help="sample from the most probable tokens that add up to P")
    add("--temperature", type=float, default=SearchOptions.temperature, help="divides the logits (default: 1)")
    add("--seed", type=int, default=1, help="the seed for --sampling (default: %(default)s)")
    add("--raw", action="store_true", help="disable the document rules, such as sentence splitting")
    add(
        "--json",
        action="store_true",
        help="with -o, print the line count, the time after startup and the parameter count",
    )


def run_subcommand(options: Namespace) -> None:
    from charnmt_plugin.fileio.text_reader import batch_lines, read_input_lines, read_lines

    # Importing Numba creates many long-lived objects. Scanning them, also at exit, takes a quarter of a short job.
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)
    search_options = _build_search_options(options)
    _validate_output(options)
    # A file is read twice, so that invalid input is rejected immediately and before any output.
    input_line_count = None
    if Path(options.input).is_file():
        batches = batch_lines(read_lines(options.input), raw=options.raw, max_lines=1_000)
        input_line_count = sum(len(batch.lines) for batch in batches)

    from charnmt_plugin import load
    from charnmt_plugin.decoding.batch_decoder import load_kernels

    translator = load(options.models, device=options.device, precision=options.precision)
    results = translator.stream_results(read_input_lines(options.input), search_options, raw=options.raw)
    records: Iterable[str]
    if (options.format or ("jsonl" if options.nbest > 1 else "text")) == "jsonl":
        records = (_format_jsonl(source, translations) for source, translations in results)
    else:
        records = (_format_text(translations, options.nbest) for _, translations in results)
    if not (options.input == "-" and sys.stdin.isatty()):  # A progress bar would overwrite what the user types.
        records = track_progress(records, "Translating", input_line_count)
    if options.json:
        load_kernels(translator.backend_name)  # This counts as startup latency, which the reported time excludes.
    start_time = time.perf_counter()
    line_count = _write_output(records, options.output)
    if options.json:
        seconds = time.perf_counter() - start_time
        print_json({"lines": line_count, "seconds": seconds, "parameters": translator.parameters})


def _build_search_options(options: Namespace) -> SearchOptions:
    sampling = build_sampling_options(options.sampling, options.sampling_topk, options.sampling_topp, options.seed)
    search_options = SearchOptions(
        **parse_search_options(options), nbest=options.nbest, temperature=options.temperature, sampling_options=sampling
    )
    search_options.validate_nbest()
    return search_options


def _validate_output(options: Namespace) -> None:
    """Reject an output path that is a directory, an input, a model or a read-only file."""
    if options.output == "-":
        if options.json:
            raise InputError("--json prints to standard output, so the translations need a file. Pass -o FILE.")
        return
    output_path = Path(options.output)
    if output_path.is_dir():
        raise InputError(f"-o {output_path} is a directory. Pass a file path.")
    if not output_path.is_file():
        return
    for input_path in (*options.models, options.input):
        if Path(input_path).is_file() and output_path.samefile(input_path):
            raise InputError(f"The output would replace {input_path}. Pass another path to -o.")
    if options.output.startswith(_STREAM_PREFIXES):
        return
    if not output_path.stat().st_mode & 0o222:
        raise InputError(f"{output_path} is read-only. Pass another path to -o.")
    if _is_model_file(output_path):
        raise InputError(f"The output would replace the model {output_path}. Pass another path to -o.")


def _format_jsonl(source: str, translations: list["Translation"]) -> str:
    entries = [
        {"text": translation.text, "score": translation.score, "is_truncated": translation.is_truncated}
        for translation in translations
    ]
    return json.dumps({"source": source, "translations": entries}, ensure_ascii=False)


def _format_text(translations: list["Translation"], line_count: int) -> str:
    """Return exactly `line_count` lines, so that the output stays aligned. A short list repeats its last entry."""
    return "\n".join(translations[min(rank, len(translations) - 1)].text for rank in range(line_count))


def _is_model_file(path: Path) -> bool:
    """Recognize a model directory's files by name, and a checkpoint by content: `.pt` also means Portuguese text."""
    from charnmt_plugin.checkpoints.model_directory import is_in_model_directory

    if is_in_model_directory(path):
        return True
    with path.open("rb") as file:
        header = file.read(1_024)
    return header.startswith(_MODEL_SIGNATURES) or (path.suffix == ".pt" and b"\0" in header)


def _write_output(records: Iterable[str], output: str) -> int:
    """Write `records` to a stream as they arrive, or atomically to a regular file. Return their number."""
    from xopen import xopen

    from charnmt_plugin.fileio.atomic_write import write_atomically

    if output == "-":
        return _write_records(records, sys.stdout.buffer)
    path = Path(output)
    if output.startswith(_STREAM_PREFIXES) or (path.exists() and not path.is_file()):  # Must not be replaced.
        with path.open("ab") as stream:
            return _write_records(records, stream)
    with write_atomically(path) as temporary_path, xopen(temporary_path, "wb", threads=0) as file:
        return _write_records(records, file, flush=False)


def _write_records(records: Iterable[str], stream: BinaryIO, *, flush: bool = True) -> int:
    record_count = 0
    for record in records:
        record_count += 1
        stream.write(f"{record}\n".encode())
        if flush:
            stream.flush()
    return record_count
