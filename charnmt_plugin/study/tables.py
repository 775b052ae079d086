"""Converts a study's results to the tables and plots that all report formats share."""

from dataclasses import dataclass

from charnmt_plugin.data.segmentation_statistics import SegmentationRow, format_segmentation_rows
from charnmt_plugin.evaluation.diagnostics import format_diagnostics_column
from charnmt_plugin.evaluation.morphology.suite import format_morphology_column
from charnmt_plugin.evaluation.plots import Curve, Plot, build_noise_plot
from charnmt_plugin.evaluation.robustness import format_sensitivity_rows
from charnmt_plugin.study.results import Results


@dataclass(frozen=True)
class Section:
    key: str
    title: str
    note: str
    rows: list[list[str]]  # The first row is the header. Empty if the section has no table.
    plot: Plot | None = None
    is_prose: bool = False  # Cells contain sentences, not numbers.


def build_sections(results: Results) -> list[Section]:
    """Return the report's sections in order, omitting evaluations that the study did not run."""
    sections = [_build_quality_section(results), _build_cost_section(results)]
    builders = {
        "robustness": _build_robustness_section,
        "diagnose": _build_diagnostics_section,
        "morpheval": _build_morphology_section,
        "contrastive": _build_contrastive_section,
    }
    for command, build_section in builders.items():
        if systems := {name: system[command] for name, system in results["systems"].items() if command in system}:
            sections.append(build_section(systems, results))
    sections += [_build_learning_curve_section(results), _build_segmentation_section(results)]
    if results["samples"]:
        sections.append(_build_sample_section(results))
    return sections


def _build_quality_section(results: Results) -> Section:
    metrics = results["metrics"]
    (main_key, main_metric), *other_metrics = metrics.items()
    decimals = main_metric["decimals"]
    other_titles = [metric["title"] for _, metric in other_metrics]
    rows = [["System", "Merges", main_metric["title"], "95% interval", "Δ best", "Δ parent", *other_titles]]
    for name, system in results["systems"].items():
        quality = system["quality"][main_key]
        comparisons = (quality.get(key) for key in ("from_best", "from_parent"))
        parent_merges = results["systems"][system["parent"]]["merges"][-1:] if system["parent"] else []
        rows.append([
            name,
            " → ".join(map(str, parent_merges + system["merges"])),
            f"{quality['score']:.{decimals}f}",
            " to ".join(f"{bound:.{decimals}f}" for bound in quality["interval"]),
            *(_format_comparison(comparison, decimals) if comparison else "" for comparison in comparisons),
            *(f"{system['quality'][key]['score']:.{metric['decimals']}f}" for key, metric in other_metrics),
        ])  # fmt: skip
    note = (
        f"{results['test_lines']:,} test lines, {' to '.join(results['languages'])}. "
        f"Differences in {main_metric['title']} have the 95% interval of a paired bootstrap, and † marks p < 0.05. "
        + " ".join(f"{metric['title']}: {metric['signature']}." for metric in metrics.values())
    )
    return Section("quality", "Quality", note, rows)


def _format_comparison(comparison: Results, decimals: int) -> str:
    values = comparison["difference"], *comparison["difference_interval"]
    difference, lower, upper = (f"{value:+.{decimals}f}" for value in values)
    significance_marker = "†" if comparison["p_value"] < 0.05 else ""
    return f"{difference}{significance_marker} ({lower} to {upper})"


def _build_cost_section(results: Results) -> Section:
    header = (
        "System",
        "Architecture",
        "Parameters",
        "Updates",
        "Minutes",
        "Trained sentences/s",
        "Beam",
        "Translated sentences/s",
    )
    rows = [list(header)]
    for name, system in results["systems"].items():
        runs, decoding = system["training"], system["translate"]
        seconds = sum(run["seconds"] for run in runs) + system.get("distillation", {}).get("seconds", 0)
        rows.append([
            name,
            system["arch"],
            f"{decoding['parameters']:,}",
            f"{sum(run['updates'] for run in runs):,}",
            f"{seconds / 60:,.1f}",
            f"{runs[-1]['sentences_per_second'] or 0:,.0f}",
            str(system["beam"]),
            f"{decoding['lines'] / decoding['seconds']:,.1f}",
        ])  # fmt: skip
    note = (
        "Updates and minutes include a system's ancestors, and minutes also its teachers' training and translating. "
        "Training throughput is that of its last run, including validation. Stages were timed while they ran "
        "concurrently on a partition of the machine."
    )
    return Section("cost", "Size and speed", note, rows)


def _build_robustness_section(outputs: Results, results: Results) -> Section:
    systems = {name: output["systems"][0] for name, output in outputs.items()}
    note = (
        f"Each source word is misspelt with probability p (noise: {results['evaluation']['noise']}). "
        "BLEU ≈ βp + α is fitted by least squares. β/α closer to 0 is more robust."
    )
    return Section("robustness", "Robustness", note, format_sensitivity_rows(systems), build_noise_plot(systems))


def _join_columns(columns: dict[str, dict[str, str]]) -> list[list[str]]:
    """Return a table with one column per system and one row per category."""
    names = next(iter(columns.values()))
    return [["Category", *columns], *([name, *(column[name] for column in columns.values())] for name in names)]


def _build_diagnostics_section(systems: Results, _: Results) -> Section:
    rows = _join_columns({name: format_diagnostics_column(result) for name, result in systems.items()})
    note = "One random span is inserted into each test source. The single words are a sample of the training sources'."
    return Section("diagnostics", "Copying and single words", note, rows)


def _build_morphology_section(systems: Results, _: Results) -> Section:
    rows = _join_columns({name: format_morphology_column(result) for name, result in systems.items()})
    return Section("morphology", "Morphology", "MorphEval accuracy in percent. Lower entropy is better.", rows)


def _build_contrastive_section(systems: Results, _: Results) -> Section:
    columns = {
        name: {
            key: f"{row['accuracy']:.1f}" for key, row in [*result["categories"].items(), ("total", result["total"])]
        }
        for name, result in systems.items()
    }
    note = "The percentage of pairs in which the reference scores above the contrastive translation."
    return Section("contrastive", "Contrastive pairs", note, _join_columns(columns))


def _build_learning_curve_section(results: Results) -> Section:
    curves = []
    for name, system in results["systems"].items():
        runs, minutes, bits = system["training"], [], []
        for index in range(len(runs) - len(system["merges"]), len(runs)):
            elapsed_seconds = sum(run["seconds"] for run in runs[:index])
            for update, value in runs[index]["validation_bits_per_sentence"]:
                minutes.append((elapsed_seconds + runs[index]["seconds"] * update / runs[index]["updates"]) / 60)
                bits.append(value)
        curves.append(Curve(name, not system["source_merges"], minutes, bits))
    note = "Bits per sentence are comparable across merge counts. A finetuned system's curve continues its parent's."
    plot = Plot("Minutes of training", "Validation bits per sentence", curves)
    return Section("learning", "Learning curves", note, [], plot)


def _build_segmentation_section(results: Results) -> Section:
    rows = format_segmentation_rows([SegmentationRow(**row) for row in results["segmentation"]])
    return Section("segmentation", "Segmentation", "On the training text, both languages together.", rows)


def _build_sample_section(results: Results) -> Section:
    rows = [["Line", "System", "Text"]]
    for sample in results["samples"]:
        rows += [[str(sample["line"]), "(source)", sample["source"]], ["", "(reference)", sample["reference"]]]
        rows += [["", name, text] for name, text in sample["translations"].items()]
    return Section("samples", "Sample translations", "A random sample of test lines.", rows, is_prose=True)
