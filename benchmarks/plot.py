"""The plot of decoding throughput."""

from pathlib import Path

from matplotlib.figure import Figure

_COLORS = {"charnmt": "#c0392b", "CTranslate2": "#2c6fad", "upstream fairseq": "#888888"}


def plot_throughputs(throughputs: dict[str, dict[str, float]], path: Path) -> None:
    """Write a bar chart of `throughputs`, which has sentences per second by case and then by system."""
    figure = Figure(figsize=(8, 1 + 0.6 * len(throughputs)), layout="constrained")
    axes = figure.subplots()
    for system_index, (system, color) in enumerate(_COLORS.items()):
        widths = {index: case[system] for index, case in enumerate(throughputs.values()) if system in case}
        y_positions = [index + 0.27 * (system_index - 1) for index in widths]
        bars = axes.barh(y_positions, list(widths.values()), 0.27, color=color, label=system)
        axes.bar_label(bars, fmt="{:,.1f}", padding=2, size=8)
    axes.set_yticks(range(len(throughputs)), list(throughputs))
    axes.invert_yaxis()
    axes.set_xscale("log")
    axes.margins(x=0.1)
    axes.set_xlabel("Throughput (sentences/s)")
    figure.legend(loc="outside upper center", ncols=3)
    figure.savefig(path, dpi=110)
