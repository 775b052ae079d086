"""SentencePiece's BPE trainer, run in a child process.

The trainer is one C++ call that ignores signals. A child process can be terminated at once, and its log gives progress.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable

import sentencepiece

from charnmt_plugin.errors import InputError
from charnmt_plugin.fileio.progress import create_progress_bar

# With the default SIGPIPE action, the child terminates at its next log line if the parent was killed.
_TRAINER_PROGRAM = """
import json, signal, sys, sentencepiece
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
options = json.loads(sys.argv[1])
sentencepiece.SentencePieceTrainer.train(sentence_iterator=sys.stdin.buffer, model_writer=sys.stdout.buffer, **options)
"""
_TRAINER_OPTIONS = {
    "input_format": "tsv",
    "model_type": "bpe",
    "hard_vocab_limit": False,
    "character_coverage": 1.0,
    "max_sentencepiece_length": 64,
    "normalization_rule_name": "identity",
    "add_dummy_prefix": False,
    "remove_extra_whitespaces": False,
    "split_by_unicode_script": False,
    "split_by_number": False,
}
_LOGGED_MERGE_COUNT = re.compile(rb"freq=\d+ (?:merges|size)=(\d+)")


def train_bpe(run_counts: Counter[str], vocab_size: int, merges: int) -> list[str]:
    """Return the tokens, by rank, of a BPE model of at most `vocab_size` tokens. `merges` is the progress total."""
    options = json.dumps({**_TRAINER_OPTIONS, "vocab_size": vocab_size})
    command = [sys.executable, "-P", "-c", _TRAINER_PROGRAM, options]
    with tempfile.TemporaryFile() as input_file, tempfile.TemporaryFile() as model_file:
        input_file.writelines(f"{run}\t{count}\n".encode() for run, count in sorted(run_counts.items()))
        input_file.seek(0)
        with subprocess.Popen(command, stdin=input_file, stdout=model_file, stderr=subprocess.PIPE) as process:
            try:
                last_log_line = _track_merges(process.stderr or (), merges)
                process.wait()
            finally:
                process.kill()
        if process.returncode < 0:
            raise InputError(f"Learning merges was terminated by signal {-process.returncode}. Check the free memory.")
        if process.returncode:
            raise InputError(f"Learning merges failed: {last_log_line}")
        model_file.seek(0)
        processor = sentencepiece.SentencePieceProcessor(model_proto=model_file.read())
    return processor.id_to_piece(list(range(len(processor))))


def _track_merges(log: Iterable[bytes], merges: int) -> str:
    """Show the progress in the trainer's `log`, and return its last line."""
    line = b""
    with create_progress_bar("Learning merges", merges, unit="merges") as progress_bar:
        for line in log:
            if match := _LOGGED_MERGE_COUNT.search(line):
                progress_bar.update(min(int(match[1]), merges) - progress_bar.n)
    return line.decode(errors="replace").strip()
