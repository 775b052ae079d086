"""Decoding throughput of charnmt with its default settings, against tuned baselines."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import batched
from statistics import fmean, median

import sacrebleu

from benchmarks.gpu_monitor import MIN_INTERVAL_SECONDS, GpuMonitor
from benchmarks.plot import plot_throughputs
from benchmarks.report import Report, Row, format_cell
from benchmarks.systems import ENGINE_LABELS, System
from benchmarks.tuning import apply_tuned_settings
from benchmarks.workloads import Pair, Workloads

_TITLE = "Decoding throughput in sentences/s, excluding startup. Paired values are charnmt's / the baseline's"
_SCORED_LINE_COUNT = 1000
_MAX_UPSTREAM_TUNING_LINES = 1024
_NEWS_MIN_LENGTH = 105  # These captions have 120 characters on average, as WMT's news sentences do.


@dataclass(frozen=True)
class Case:
    model: str
    beam: int
    line_count: int  # In each round.
    tuning_line_count: int  # In each round of tuning.
    round_count: int = 5
    is_unbatched: bool = False
    min_length: int = 0  # Of a source, in characters.
    includes_unpruned: bool = False
    # Upstream fairseq is slow, so it translates only the first lines of the first rounds.
    upstream_line_count: int = 0
    upstream_round_count: int = 1

    def __str__(self) -> str:
        name = f"{self.model}, {'greedy' if self.beam == 1 else f'beam {self.beam}'}"
        if self.min_length:
            name += ", news-length lines"
        return f"{name}, batch size 1" if self.is_unbatched else name

    def list_systems(self) -> Iterator[System]:
        system = System("charnmt", self.model, self.beam, self.is_unbatched)
        yield system
        # CTranslate2 cannot run the recipe, so it runs a subword model of the same size.
        yield replace(system, engine="ctranslate2", model="subwords" if self.model == "recipe" else self.model)
        if self.includes_unpruned:
            yield replace(system, settings={"prune_margin": 0})
        if self.upstream_line_count:
            yield replace(system, engine="fairseq")


# The line counts suit 2 cores: they give a baseline's workers equal numbers of batches.
_CPU_CASES = [
    Case("small", 5, 256, 64, includes_unpruned=True, upstream_line_count=96, upstream_round_count=3),
    Case("small", 1, 512, 256),
    Case("small", 5, 80, 16, is_unbatched=True),
    Case("small", 1, 120, 30, is_unbatched=True),
    Case("narrow", 5, 384, 128),
    Case("recipe", 5, 1024, 512),
    Case("base", 5, 48, 32, round_count=3, min_length=_NEWS_MIN_LENGTH),
]
_GPU_CASES = [
    Case("small", 5, 10_000, 4096, round_count=2, upstream_line_count=10_000),
    Case("small", 5, 10, 5, round_count=3, is_unbatched=True, upstream_line_count=10),
    Case("base", 5, 10_000, 4096, round_count=2, upstream_line_count=10_000),
    Case("base", 5, 10, 5, round_count=3, is_unbatched=True, upstream_line_count=5),
    Case("recipe", 5, 10_000, 4096, round_count=2),
    Case("recipe", 5, 10, 5, round_count=3, is_unbatched=True),
]


@dataclass
class _Result:
    """A system's measurements in one case."""

    system: System
    throughputs: list[float] = field(default_factory=list)  # One for each round.
    translations: dict[Pair, str] = field(default_factory=dict)
    busy_percentage: int | None = None
    has_failed: bool = False


def get_cases(workloads: Workloads) -> list[Case]:
    cases = _GPU_CASES if workloads.uses_gpu_cases else _CPU_CASES
    return [case for case in cases if re.search(workloads.case_pattern, str(case))]


def _prepare_system(workloads: Workloads, case: Case, system: System) -> System:
    """Return `system`, tuned and warmed up."""
    line_count = case.tuning_line_count
    if system.engine == "fairseq":
        line_count = min(line_count, case.upstream_line_count // 2, _MAX_UPSTREAM_TUNING_LINES)
    system = apply_tuned_settings(workloads, system, line_count, case.min_length)
    if workloads.uses_gpu_cases and system.engine != "fairseq":  # Captures the CUDA graphs and allocates the buffers.
        line_count = case.line_count if system.engine == "charnmt" else case.tuning_line_count
        system.time_translation(workloads, workloads.get_tuning_lines(workloads.limit_count(line_count)))
    return system


def _run_round(workloads: Workloads, case: Case, result: _Result, pairs: tuple[Pair, ...]) -> None:
    if result.system.engine == "fairseq":
        if len(result.throughputs) == case.upstream_round_count:
            return
        pairs = pairs[: case.upstream_line_count]
    samples_gpu = workloads.uses_gpu_cases and not result.throughputs
    with GpuMonitor() as monitor:
        lines = [pair.source for pair in pairs]
        timed = result.system.time_translation(workloads, lines, MIN_INTERVAL_SECONDS if samples_gpu else 0)
    if samples_gpu:
        result.busy_percentage = monitor.get_busy_percentage(timed["start_timestamp"], timed["end_timestamp"])
    result.throughputs.append(len(pairs) / timed["seconds"])
    result.translations.update(zip(pairs, timed["translations"], strict=True))


def _measure_case(workloads: Workloads, report: Report, case: Case) -> list[_Result]:
    """Run the systems in turn on each round's lines. A system that fails is left out of the remaining rounds."""
    results = [_Result(system) for system in case.list_systems()]

    def run_step(result: _Result, pairs: tuple[Pair, ...] | None) -> None:
        if result.has_failed:
            return
        with report.catch_failure(f"{case}: {ENGINE_LABELS[result.system.engine]}"):
            result.has_failed = True
            if pairs is None:
                result.system = _prepare_system(workloads, case, result.system)
            else:
                _run_round(workloads, case, result, pairs)
            result.has_failed = False

    report.print_progress(f"Tuning the baselines: {case}")
    for result in results:
        run_step(result, None)
    report.print_progress(f"Timing: {case}")
    line_count = workloads.limit_count(case.line_count)
    pairs = workloads.get_timed_pairs(line_count * workloads.limit_count(case.round_count), case.min_length)
    for round_index, round_pairs in enumerate(batched(pairs, line_count)):
        # The order alternates, so that a drift in the machine's speed favours no system.
        for result in reversed(results) if round_index % 2 else results:
            run_step(result, round_pairs)
    return results


def _build_row(case: Case, charnmt: _Result, baseline: _Result) -> Row:
    """Compare two results. The speedup is the median over the rounds, and the scores are on lines that both have."""
    speedups = [first / second for first, second in zip(charnmt.throughputs, baseline.throughputs, strict=False)]
    pairs = min(filter(None, (charnmt.translations, baseline.translations)), key=len, default={})
    scored_pairs = list(pairs)[:_SCORED_LINE_COUNT]
    references = [[pair.reference for pair in scored_pairs]]

    def format_scores(compute_score: Callable[[list[str]], float]) -> str:
        return " / ".join(
            f"{compute_score([result.translations[pair] for pair in scored_pairs]):.1f}"
            if result.translations and result.translations.keys() >= set(scored_pairs)
            else "-"
            for result in (charnmt, baseline)
        )

    baseline_label = ENGINE_LABELS[baseline.system.engine]
    busy_percentages = [format_cell(result.busy_percentage) for result in (charnmt, baseline)]
    return {
        "Model and search": f"{case}, unpruned" if charnmt.system.settings else str(case),
        "Baseline": baseline_label if baseline.system.model == case.model else f"{baseline_label}, subwords",
        "charnmt's throughput": median(charnmt.throughputs) if charnmt.throughputs else None,
        "Baseline's throughput": median(baseline.throughputs) if baseline.throughputs else None,
        "Speedup": median(speedups) if speedups else None,
        "Range over rounds": f"{min(speedups):.2f} to {max(speedups):.2f}" if len(speedups) > 1 else None,
        "GPU busy, %": " / ".join(busy_percentages) if any(busy_percentages) else None,
        "BLEU": format_scores(lambda lines: sacrebleu.corpus_bleu(lines, references).score),
        "Mean output characters": format_scores(lambda lines: fmean(map(len, lines))),
        "Baseline's settings": ", ".join(f"{name} {value}" for name, value in baseline.system.settings.items()),
    }


def measure_throughput(workloads: Workloads, report: Report) -> None:
    throughputs: dict[str, dict[str, float]] = {}
    for case in get_cases(workloads):
        with report.catch_failure(str(case)):
            default, ctranslate2, *others = _measure_case(workloads, report, case)
            comparisons = [
                (other, ctranslate2) if other.system.engine == "charnmt" else (default, other)
                for other in (ctranslate2, *others)
            ]
            for comparison in comparisons:
                row = _build_row(case, *comparison)
                report.add_row(_TITLE, row)
                for result in comparison:
                    if result.throughputs:
                        case_throughputs = throughputs.setdefault(str(row["Model and search"]), {})
                        case_throughputs[ENGINE_LABELS[result.system.engine]] = median(result.throughputs)
    if throughputs:
        plot_throughputs(throughputs, workloads.work_directory / "decoding.png")
