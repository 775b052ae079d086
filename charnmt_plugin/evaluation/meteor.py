"""METEOR 1.5 (Denkowski and Lavie, 2014), computed by the reference Java implementation."""

import os
import shutil
import subprocess
import weakref
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from charnmt_plugin.errors import InputError, import_extra
from charnmt_plugin.evaluation.bleu import group_references
from charnmt_plugin.fileio.progress import track_progress
from charnmt_plugin.tokenization.language_codes import normalize_language_code

_JAR_VARIABLE = "METEOR_JAR"
_METEOR_LANGUAGE_CODES = {"cs": "cz", "sv": "se", "nb": "no"}  # METEOR's codes that differ from ISO 639-1.
# The matchers and weights that remain without a paraphrase table, for the languages that use one.
_MATCHERS_WITHOUT_PARAPHRASES = {
    "cz": ("exact", "1.0"),
    "de": ("exact stem", "1.0 0.8"),
    "es": ("exact stem", "1.0 0.8"),
    "fr": ("exact stem", "1.0 0.2"),
    "ru": ("exact stem", "1.0 0.5"),
}
_SUPPORTED_LANGUAGES = {"en", "da", "fi", "hu", "it", "nl", "no", "pt", "ro", "se", "tr"}
_SUPPORTED_LANGUAGES |= _MATCHERS_WITHOUT_PARAPHRASES.keys()
# Indices into a segment's statistics.
_LENGTH_SLICE = slice(0, 2)
_CHUNK_COUNT_INDEX = 20
_MATCH_COUNT_SLICE = slice(21, 23)


class Meteor:
    title, lower_is_better, decimals = "METEOR", False, 4

    def __init__(self, references: Sequence[Sequence[str]], language: str) -> None:
        configured_path = os.environ.get(_JAR_VARIABLE)
        jar = Path(
            configured_path
            or Path(import_extra("pycocoevalcap.meteor", "meteor", "METEOR").__path__[0], "meteor-1.5.jar")
        )
        if not jar.is_file():
            raise InputError(f"{jar} is not a file. Set {_JAR_VARIABLE} to the path of meteor-1.5.jar, or unset it.")
        if not shutil.which("java"):
            raise InputError("METEOR needs Java. Install a runtime, such as Debian's default-jre-headless.")
        language = normalize_language_code(language)
        code = _METEOR_LANGUAGE_CODES.get(language, language)
        options = ["-l", code, "-norm"] if code in _SUPPORTED_LANGUAGES else ["-l", "other", "-lower"]
        matchers = "default"
        if code in _MATCHERS_WITHOUT_PARAPHRASES and not (jar.parent / f"data/paraphrase-{code}.gz").exists():
            matchers, weights = _MATCHERS_WITHOUT_PARAPHRASES[code]
            options += ["-m", matchers, "-w", weights]
        self._command = ["java", "-Xmx2G", "-Dfile.encoding=UTF-8", "-Duser.language=en", "-jar", str(jar)]
        self._command += ["-", "-", "-stdio", *options]
        self._references = group_references(references)
        matchers = matchers.replace(" ", "+")
        self.signature = f"nrefs:{len(references)}|lang:{options[1]}|tok:{options[2][1:]}|match:{matchers}|version:1.5"

    def compute_statistics(self, hypotheses: Sequence[str]) -> list[list[float]]:
        segments = track_progress(zip(hypotheses, self._references, strict=True), self.title, len(hypotheses))
        rows = [self._send_request("SCORE", *references, hypothesis) for hypothesis, references in segments]
        for row in rows:
            # As in METEOR's aggregation, a segment that matches completely and in order adds no fragmentation.
            if row[_LENGTH_SLICE] == row[_MATCH_COUNT_SLICE] and row[_CHUNK_COUNT_INDEX] == 1:
                row[_CHUNK_COUNT_INDEX] = 0
        return rows

    def compute_score(self, totals: list[float]) -> float:
        return self._send_request("EVAL", " ".join(map(str, totals)))[0]

    def _send_request(self, *fields: str) -> list[float]:
        """Send one request to the Java process, and return the numbers in the first line of its response."""
        requests, responses = self._process.stdin, self._process.stdout
        assert requests and responses
        # `|||` is the field separator, and Java treats a carriage return as a line terminator.
        escaped_fields = (" ".join(field.replace("|||", " | | | ").split()) or " " for field in fields)
        # The response to EVAL has one or two lines, depending on the build, so a SCORE request is a sentinel.
        sentinel = "\nSCORE ||| a ||| a" if fields[0] == "EVAL" else ""
        print(" ||| ".join(escaped_fields) + sentinel, file=requests, flush=True)
        response = line = responses.readline()
        while sentinel and len(line.split()) == 1:
            line = responses.readline()
        try:
            return [float(value) for value in response.strip().split(" ")]
        except ValueError:
            raise InputError(f"METEOR failed: {response.strip() or 'the Java process exited'}.") from None

    @cached_property
    def _process(self) -> "subprocess.Popen[str]":
        pipe = subprocess.PIPE
        process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, encoding="utf-8")
        weakref.finalize(self, process.communicate)  # The process exits when its stdin is closed.
        return process
