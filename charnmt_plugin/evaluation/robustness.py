"""Noise sensitivity (Libovický and Fraser, 2020): β/α of the fit BLEU ≈ βp + α over the noise probability p."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict

import numpy as np

from charnmt_plugin.errors import InputError
from charnmt_plugin.evaluation.bootstrap import BootstrapEstimate, compute_bootstrap_estimate
from charnmt_plugin.evaluation.metrics import Metric
from charnmt_plugin.evaluation.noise import NoiseFunction, add_noise
from charnmt_plugin.fileio.progress import track_progress

if TYPE_CHECKING:
    from charnmt_plugin.translator import Translator

PROBABILITIES = [tenths / 10 for tenths in range(11)]

SearchArguments = dict[str, Any]  # Keyword arguments of `Translator.stream`.


class SweepResult(TypedDict):
    alpha: float
    beta: float
    sensitivity: float | None
    interval: list[float] | None
    bleu: list[float]  # One score for each of `PROBABILITIES`.
    source_merges: int


def build_noisy_sources(sources: Sequence[str], noise_function: NoiseFunction, seed: int) -> list[list[str]]:
    """Return a noisy copy of `sources` for each of `PROBABILITIES`."""
    noisy_sources = add_noise(sources, noise_function, PROBABILITIES, seed)
    if noisy_sources[0] == noisy_sources[-1]:
        raise InputError("The noise changes no word of the source. Pass a noise table for the source language.")
    return noisy_sources


def translate_distinct(translator: "Translator", lines: Sequence[str], search: SearchArguments) -> dict[str, str]:
    """Translate each distinct line once, and return a mapping from line to translation."""
    distinct_lines = list(dict.fromkeys(lines))
    # Raw output is comparable with published scores.
    translations = translator.stream(distinct_lines, raw=True, **search)
    return dict(zip(distinct_lines, track_progress(translations, "Translating", len(distinct_lines)), strict=True))


def run_noise_sweep(
    translator: "Translator", noisy_sources: list[list[str]], bleu: Metric, search: SearchArguments
) -> SweepResult:
    """Translate the result of `build_noisy_sources`, and fit BLEU as a linear function of noise probability."""
    translations = translate_distinct(translator, [line for lines in noisy_sources for line in lines], search)
    estimates = [compute_bootstrap_estimate(bleu, [translations[line] for line in lines]) for lines in noisy_sources]
    # [probability_count, 1 + resample_count]
    scores = np.array([[estimate.score, *estimate.resampled] for estimate in estimates])
    betas, alphas = np.polyfit(PROBABILITIES, scores, 1)
    ratio = None
    if alphas.min() > 0:  # The sensitivity is undefined for a model with zero BLEU.
        ratio = BootstrapEstimate(float(betas[0] / alphas[0]), betas[1:] / alphas[1:])
    return {
        "alpha": float(alphas[0]),
        "beta": float(betas[0]),
        "sensitivity": ratio.score if ratio else None,
        "interval": ratio.interval if ratio else None,
        "bleu": scores[:, 0].tolist(),
        "source_merges": translator.merges[0],
    }


def format_sensitivity_rows(systems: dict[str, SweepResult]) -> list[list[str]]:
    """Return a table header, followed by one row per system."""
    rows = [["System", "BLEU at p = 0", "at 0.5", "at 1", "α", "β", "β/α", "95% interval"]]
    for name, result in systems.items():
        cells = [f"{value:.2f}" for value in (*result["bleu"][::5], result["alpha"], result["beta"])]
        interval = result["interval"]
        ratio = [f"{result['sensitivity']:.3f}", "{:.3f} to {:.3f}".format(*interval)] if interval else ["", ""]
        rows.append([name, *cells, *ratio])
    return rows
