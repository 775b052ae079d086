"""Collects the results of a finished study as JSON-serializable values."""

import json
import random
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from charnmt_plugin.checkpoints.format import get_update_count, read_state
from charnmt_plugin.data.data_bin import DataBin
from charnmt_plugin.data.segmentation_statistics import compute_segmentation_table
from charnmt_plugin.evaluation.bleu import group_references
from charnmt_plugin.evaluation.bootstrap import compute_bootstrap_estimate
from charnmt_plugin.evaluation.metrics import Metric, build_metrics
from charnmt_plugin.fileio.text_reader import read_lines, read_parallel
from charnmt_plugin.study.config import Study, System, get_merge_counts
from charnmt_plugin.study.stages import LOG_FILENAME, RESULT_FILENAME, TRANSLATION_FILENAME, Plan, Stage, get_test_paths

Results = dict[str, Any]  # A JSON object of report.json. Its keys are a stored format.


def collect_results(study: Study, plan: Plan, output_directory: Path) -> Results:
    """Read the outputs of every stage of `plan`, and score each system's translations."""
    sources, *references = read_parallel(get_test_paths(study))
    metrics = build_metrics(study.evaluation.metrics, references, study.data.target)
    translations = {
        name: list(read_lines(output_directory / stages.evaluations["translate"].directory / TRANSLATION_FILENAME))
        for name, stages in plan.systems.items()
    }
    quality = {key: _compare_systems(metric, translations, study.systems) for key, metric in metrics.items()}
    systems: Results = {}
    for system in study.systems:
        stages = plan.systems[system.name]
        # Runs are listed in chronological order, starting with those of the system's ancestors.
        ancestor_runs = systems[system.parent]["training"] if system.parent else []
        systems[system.name] = {
            "arch": system.runs[-1]["arch"],
            "merges": [flags["merges"] for flags in system.runs],
            "source_merges": get_merge_counts(system.runs[-1])[0],
            "parent": system.parent,
            "beam": system.beam,
            "quality": {key: scores[system.name] for key, scores in quality.items()},
            "training": [*ancestor_runs, *(_summarize_training(stage, output_directory) for stage in stages.training)],
            **{name: _read_result(stage, output_directory) for name, stage in stages.evaluations.items()},
        }
        if teacher_seconds := _sum_teacher_seconds(system.name, systems, plan, output_directory):
            systems[system.name]["distillation"] = {"teachers": system.teachers, "seconds": teacher_seconds}
    data_bin = DataBin(output_directory / plan.data.directory / "data-bin")
    merge_counts = sorted({flags["merges"] for system in study.systems for flags in system.runs}, reverse=True)
    segment_references = group_references(references)
    sample_indices = sorted(random.Random(0).sample(range(len(sources)), min(study.evaluation.samples, len(sources))))
    return {
        "title": study.title,
        "languages": [study.data.source, study.data.target],
        "test_lines": len(sources),
        "evaluation": msgspec.structs.asdict(study.evaluation),
        "metrics": {
            key: {"title": metric.title, "signature": metric.signature, "decimals": metric.decimals}
            for key, metric in metrics.items()
        },
        "segmentation": [
            asdict(row)
            for row in compute_segmentation_table(data_bin, data_bin.build_tokenizers(), merge_counts, "train")
        ],
        "systems": systems,
        "samples": [
            {
                "line": index + 1,
                "source": sources[index],
                "reference": segment_references[index][0],
                "translations": {name: lines[index] for name, lines in translations.items()},
            }
            for index in sample_indices
        ],
    }


def _read_result(stage: Stage, output_directory: Path) -> Results:
    return json.loads((output_directory / stage.directory / RESULT_FILENAME).read_bytes())


def _sum_teacher_seconds(name: str, systems: Results, plan: Plan, output_directory: Path) -> float:
    """Return the time of the teachers' training and translating that the system `name` depends on.

    Each stage counts once, and the runs of the system and its ancestors do not count.
    """
    upstream_stages = [plan.systems[name].average]
    for stage in upstream_stages:
        upstream_stages += [other for other in dict.fromkeys(stage.dependencies) if other not in upstream_stages]
    seconds_by_stage = {run["stage"]: run["seconds"] for system in systems.values() for run in system["training"]}
    seconds_by_stage |= {run["stage"]: 0 for run in systems[name]["training"]}
    distillations = [stages.distillation for stages in plan.systems.values()]
    return sum(
        _read_result(stage, output_directory)["seconds"]
        if stage in distillations
        else seconds_by_stage.get(stage.directory.name, 0)
        for stage in upstream_stages
    )


def _compare_systems(metric: Metric, translations: dict[str, list[str]], systems: list[System]) -> Results:
    """Return each system's score, and its paired differences from the best system and from its parent."""
    estimates = {name: compute_bootstrap_estimate(metric, lines) for name, lines in translations.items()}
    best = (min if metric.lower_is_better else max)(estimates.values(), key=lambda estimate: estimate.score)
    results = {}
    for system in systems:
        estimate = estimates[system.name]
        baselines = {"best": best, "parent": estimates.get(system.parent or "")}
        results[system.name] = {"score": estimate.score, "interval": estimate.interval} | {
            f"from_{role}": estimate.compute_paired_difference(baseline)
            for role, baseline in baselines.items()
            if baseline and baseline is not estimate
        }
    return results


def _summarize_training(stage: Stage, output_directory: Path) -> Results:
    """Return the update count, duration, throughput and validation curve of a training stage."""
    directory = output_directory / stage.directory
    state = read_state(directory / "checkpoint_last.pt")
    updates = get_update_count(state) or 0
    # A resumed run repeats the updates since its last checkpoint. The later entry takes precedence.
    validations = {int(entry["valid_num_updates"]): entry for entry in _read_log_entries(directory, "valid")}
    curve = [
        [update, _compute_bits_per_sentence(entry)]
        for update, entry in sorted(validations.items())
        if update <= updates
    ]
    batch_sizes = [float(entry["train_bsz"]) for entry in _read_log_entries(directory, "train") if "train_bsz" in entry]
    seconds = state["extra_state"]["previous_training_time"]
    return {
        "stage": stage.directory.name,
        "updates": updates,
        "seconds": seconds,
        # Only a complete epoch has a representative batch size. If any epoch is complete, the first one is.
        "sentences_per_second": batch_sizes[0] * updates / seconds if batch_sizes else None,
        "validation_bits_per_sentence": curve,
    }


def _compute_bits_per_sentence(entry: dict[str, str]) -> float:
    """Return the validation loss per sentence. Unlike the loss per token, it is comparable across merge counts."""
    bits_per_token = float(entry.get("valid_nll_loss", entry["valid_loss"]))
    return bits_per_token * float(entry["valid_wpb"]) / float(entry["valid_bsz"])


def _read_log_entries(directory: Path, tag: str) -> list[dict[str, str]]:
    """Return the JSON entries that fairseq logged under `tag`."""
    log = (directory / LOG_FILENAME).read_text("utf-8", errors="replace")
    return [json.loads(entry) for entry in re.findall(rf"\| INFO \| {tag} \| (\{{[^{{}}|\n]*\}})$", log, re.MULTILINE)]
