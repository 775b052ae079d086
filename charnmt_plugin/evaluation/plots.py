"""Line plots. As in Libovický and Fraser (2020), subword systems are grey and character systems are red."""

import io
from dataclasses import dataclass
from itertools import cycle

from charnmt_plugin.evaluation.robustness import PROBABILITIES, SweepResult

FORMATS = ("png", "svg", "pdf")

_REDS = ("#c0392b", "#f0836b", "#7b1010", "#e8590c", "#d6336c")
_GREYS = ("#222222", "#777777", "#aaaaaa")
_MARKERS = "os^Dv<>PX*h"
# Omitting the date makes the output deterministic.
_METADATA_BY_FORMAT = {"svg": {"Date": None}, "pdf": {"CreationDate": None}}


@dataclass(frozen=True)
class Curve:
    name: str
    is_character_level: bool
    x: list[float]
    y: list[float]


@dataclass(frozen=True)
class Plot:
    x_label: str
    y_label: str
    curves: list[Curve]

    def render(self, file_format: str) -> bytes:
        """Return the plot as the content of a file in one of `FORMATS`."""
        import matplotlib  # Imported lazily: it adds a second of startup latency.
        from matplotlib.figure import Figure

        # System names are not parsed as math, and a fixed salt makes SVG IDs deterministic.
        with matplotlib.rc_context({"text.parse_math": False, "svg.hashsalt": "charnmt"}):
            figure = Figure(figsize=(8.5, 4.2), layout="constrained")
            axes = figure.subplots()
            colours = {True: cycle(_REDS), False: cycle(_GREYS)}
            lines = []
            for curve, marker in zip(self.curves, cycle(_MARKERS)):
                colour = next(colours[curve.is_character_level])
                lines += axes.plot(curve.x, curve.y, color=colour, marker=marker, markersize=4)
            axes.set(xlabel=self.x_label, ylabel=self.y_label)
            axes.grid(alpha=0.25)
            figure.legend(lines, [curve.name for curve in self.curves], loc="outside right upper", frameon=False)
            image = io.BytesIO()
            figure.savefig(image, format=file_format, dpi=130, metadata=_METADATA_BY_FORMAT.get(file_format))
        return image.getvalue()


def build_noise_plot(systems: dict[str, SweepResult]) -> Plot:
    """Return the plot of BLEU against noise probability, with one curve per system."""
    curves = [
        Curve(name, not result["source_merges"], PROBABILITIES, result["bleu"]) for name, result in systems.items()
    ]
    return Plot("Probability of noise in a word", "BLEU", curves)
