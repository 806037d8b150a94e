"""The look that all figures share."""

import contextlib
import io
import itertools
import math
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import matplotlib
import matplotlib.font_manager
import numpy as np
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from camix.metrics.intervals import accuracy_interval

# Okabe and Ito's colours, which stay apart under colour blindness. Markers differ as well.
COLOURS = ["#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MARKERS = "os^DvPX*"
GUIDE: dict[str, Any] = {"color": "0.55", "linewidth": 0.8, "linestyle": "--", "zorder": 0}
_FONTS_FOR_CJK = ["Noto Sans CJK JP", "WenQuanYi Zen Hei", "PingFang SC", "Microsoft YaHei"]
_SETTINGS: dict[Any, Any] = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "lines.markersize": 4,
    "lines.linewidth": 1.3,
    "figure.constrained_layout.use": True,
    "pdf.fonttype": 42,  # Embedded TrueType, as journals ask.
    "text.parse_math": False,  # A class name with dollar signs is not a formula.
    "text.usetex": False,
}
_IN_A_COLUMN = {"font.size": 7, "axes.titlesize": 7.5, "lines.markersize": 3, "lines.linewidth": 1}


class Axis(NamedTuple):
    """A metric's axis: its label, and the factor from a result's value to its units."""

    label: str
    scale: float = 100


AXES = {
    "accuracy": Axis("Accuracy (%)"),
    "ece": Axis("ECE (%)"),
    "nll": Axis("NLL", 1),
    "confidence_gap": Axis("Confidence − accuracy (points)"),
}


@contextlib.contextmanager
def styled(width: float | None = None) -> Iterator[None]:
    """Figures must be both made and rendered inside this. A narrow `width` has smaller text."""
    installed = matplotlib.font_manager.get_font_names()
    fonts = ["DejaVu Sans", *(name for name in _FONTS_FOR_CJK if name in installed)]
    settings: Any = (
        _SETTINGS | {"font.family": fonts} | (_IN_A_COLUMN if width and width < 5 else {})
    )
    with matplotlib.rc_context(settings), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # It is drawn as a box.
        yield


def line_styles(labels: Iterable[str]) -> dict[str, dict[str, Any]]:
    """A colour and a marker for each distinct label."""
    styles = zip(dict.fromkeys(labels), itertools.cycle(COLOURS), itertools.cycle(MARKERS))
    return {label: {"color": colour, "marker": marker} for label, colour, marker in styles}


def shared_legend(figure: Figure, styles: dict[str, dict[str, Any]]) -> None:
    """One legend of `line_styles` below all panels. The figure grows to make room for it."""
    _add_legend(figure, [Line2D([], [], **style) for style in styles.values()], [*styles])


def set_width(figure: Figure, inches: float) -> None:
    """Makes the figure so wide, with as many columns in a shared legend as then fit."""
    figure.set_figwidth(inches)
    for legend in [*figure.legends]:
        legend.remove()
        _add_legend(figure, legend.legend_handles, [text.get_text() for text in legend.texts])


def _add_legend(figure: Figure, handles: list[Any], labels: list[str]) -> None:
    em = matplotlib.rcParams["font.size"] / 72  # In inches.
    columns = max(int(figure.get_figwidth() / (em * (0.6 * max(map(len, labels)) + 5.6))), 1)
    lines = math.ceil(len(labels) / columns)
    figure.set_figheight(figure.get_figheight() + 1.55 * em * max(lines - 2, 0))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns)


def accuracy_bars(accuracy: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """How far the 95% interval reaches below and above each bin's accuracy, `[2, bins]`."""
    value, low, high = np.reshape([*map(accuracy_interval, accuracy, counts)], (-1, 3)).T
    return np.maximum([value - low, high - value], 0)


def render(figure: Figure, *file_formats: str) -> list[bytes]:
    """The figure as "png", "pdf" or "svg" files. It is laid out once for all, as that is slow."""
    figure.set_dpi(200)
    FigureCanvasAgg(figure)  # It keeps one renderer, and with it the sizes of the texts.
    if layout := figure.get_layout_engine():
        layout.execute(figure)
    # The layout can widen tick labels after it has made room for them, so crop to what is drawn.
    drawn, files = figure.get_tightbbox().padded(0.04), []
    with matplotlib.rc_context({"figure.constrained_layout.use": False}):
        figure.set_layout_engine(None)
        for file_format in file_formats:
            figure.savefig(file := io.BytesIO(), format=file_format, dpi=200, bbox_inches=drawn)
            files.append(file.getvalue())
    return files
