"""Time and peak memory for preprocessing raw text into a data-bin."""

import shutil

from benchmarks.measure import CORE_COUNT
from benchmarks.report import Report
from benchmarks.workloads import LANGUAGES, Workloads

_PAIR_COUNT, _MERGE_COUNT = 20_000, 8_000


def measure_preprocessing(workloads: Workloads, report: Report) -> None:
    title = f"Preprocessing {_PAIR_COUNT:,} news pairs with {_MERGE_COUNT:,} merges"
    prefix, _ = (workloads.write_text("news", "train", language, _PAIR_COUNT).stem for language in LANGUAGES)
    commands = {
        "charnmt prepare": f"charnmt prepare -s en -t de --trainpref {prefix} --merges {_MERGE_COUNT}",
        "subword-nmt and fairseq-preprocess": f"""
            cat {prefix}.en {prefix}.de | subword-nmt learn-bpe -s {_MERGE_COUNT} > codes
            subword-nmt apply-bpe -c codes < {prefix}.en > segmented.en &
            subword-nmt apply-bpe -c codes < {prefix}.de > segmented.de
            wait
            fairseq-preprocess -s en -t de --trainpref segmented --joined-dictionary --workers {CORE_COUNT}""",
    }
    for name, command in commands.items():
        measurement = workloads.measure_command(f"{command} --destdir prepared")
        shutil.rmtree(workloads.work_directory / "prepared")
        report.add_row(title, {"System": name, "Seconds": measurement.seconds, "Peak MB": measurement.peak_memory_mb})
