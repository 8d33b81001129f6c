"""Pictures of results. Each function returns a Matplotlib figure, to ``savefig`` or to show.

They need Matplotlib, open no window, and leave ``pyplot``'s state alone.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from boat_ms._support import checks
from boat_ms.datasets._checks import as_array
from boat_ms.errors import BoatImportError, BoatTypeError, BoatValueError

__all__ = ["curves", "histograms", "images"]


def curves(
    series: Mapping[str, ArrayLike],
    *,
    x: ArrayLike | None = None,
    xlabel: str = "outer step",
    ylabel: str = "",
    title: str = "",
) -> Any:
    """A line for each named series.

    Args:
        series (Mapping[str, ArrayLike]): Values by name: ``{"loss": history["outer_loss"]}``.
        x (ArrayLike | None): Where the values lie. By default at 1, 2, ...
        xlabel: The name of the horizontal axis.
        ylabel: The name of the vertical axis.
        title: The heading.

    Example:
        >>> from boat_ms import plots
        >>> figure = plots.curves({"outer loss": [0.9, 0.5, 0.4]})
    """
    figure = _figure(7, 4)
    axes, lines = figure.subplots(), []
    for name, values in _vectors(series).items():
        at = np.arange(1, len(values) + 1) if x is None else as_array(x, "x")
        if at.shape != values.shape:
            raise BoatValueError(f"{name!r} has {len(values)} values, but x has shape {at.shape}.")
        lines += axes.plot(at, values, marker="." if len(values) < 30 else "")
    axes.set(xlabel=xlabel, ylabel=ylabel, title=title)
    if x is None:
        axes.xaxis.get_major_locator().set_params(integer=True)
    axes.grid(alpha=0.3)
    axes.legend(lines, list(series))
    return _literal(figure)


def histograms(
    groups: Mapping[str, ArrayLike], *, bins: int = 30, xlabel: str = "", title: str = ""
) -> Any:
    """A histogram for each named group of values, over the same bins.

    Example:
        >>> from boat_ms import plots
        >>> figure = plots.histograms({"right": [0.9, 0.8], "wrong": [0.1]}, xlabel="weight")
    """
    vectors = _vectors(groups, matrices=True)
    every = np.concatenate(list(vectors.values()))
    if not np.isfinite(every).all():
        raise BoatValueError("A histogram cannot show a NaN or an infinity. Leave them out.")
    edges = np.histogram_bin_edges(every, checks.count("bins", bins, 1))
    figure = _figure(7, 4)
    axes = figure.subplots()
    bars = [axes.hist(values, edges, alpha=0.6)[2] for values in vectors.values()]
    axes.set(xlabel=xlabel, ylabel="count", title=title)
    axes.legend(bars, list(groups))
    return _literal(figure)


def images(
    pictures: ArrayLike, captions: Sequence[Any] = (), *, columns: int = 10, title: str = ""
) -> Any:
    """A sheet of pictures, each scaled to its own range.

    Args:
        pictures: ``[n, H, W]``, or ``[n, C, H, W]`` with one or three channels. The channels may
            also come last.
        captions: One for each picture, or none.
        columns: Pictures in a row.
        title: The heading.

    Example:
        >>> from boat_ms import datasets, plots
        >>> pixels, labels = datasets.load_digits()
        >>> figure = plots.images(pixels[:10].reshape(10, 8, 8), labels[:10])
    """
    stack = _numbers(pictures, "pictures")
    stack = stack[:, None] if stack.ndim == 3 else stack
    if stack.ndim == 4 and stack.shape[1] not in (1, 3) and stack.shape[3] in (1, 3):
        stack = np.moveaxis(stack, 3, 1)
    if stack.ndim != 4 or stack.shape[1] not in (1, 3) or not stack.size:
        raise BoatValueError(
            f"pictures must be [n, H, W], [n, 1, H, W] or [n, 3, H, W], not {np.shape(pictures)}."
        )
    if len(captions) not in (0, len(stack)):
        raise BoatValueError(f"There are {len(stack)} pictures but {len(captions)} captions.")
    columns = min(checks.count("columns", columns, 1), len(stack))
    rows = math.ceil(len(stack) / columns)
    figure = _figure(max(columns, 5), 1.25 * rows + 0.4)
    for i, picture in enumerate(np.moveaxis(stack, 1, -1)):
        axes = figure.add_subplot(rows, columns, i + 1, xticks=[], yticks=[])
        axes.imshow((picture - picture.min()) / (np.ptp(picture) or 1), cmap="gray_r")
        axes.set_xlabel(str(captions[i]) if len(captions) else "", fontsize=9)
    figure.suptitle(title)
    return _literal(figure)


def _figure(width: float, height: float) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise BoatImportError("Plots need Matplotlib. Run `pip install matplotlib`.") from error
    return Figure(figsize=(width, height), layout="constrained")


def _vectors(named: Mapping[str, ArrayLike], *, matrices: bool = False) -> dict[str, np.ndarray]:
    if not isinstance(named, Mapping) or not named:
        raise BoatValueError('Give the values by name, as in {"loss": history["outer_loss"]}.')
    vectors = {name: _numbers(values, repr(name)) for name, values in named.items()}
    for name, values in vectors.items():
        if not matrices and values.squeeze().ndim > 1:
            raise BoatValueError(f"{name!r} has the shape {values.shape}. Name each line apart.")
    return {name: values.ravel() for name, values in vectors.items()}


def _numbers(values: ArrayLike, name: str) -> np.ndarray:
    array = as_array(values, name)
    if array.dtype.kind not in "biuf":
        raise BoatTypeError(f'{name} must hold numbers, as `history["outer_loss"]` does.')
    return array.astype(float)


def _literal(figure: Any) -> Any:
    """Keep a name with dollar signs from being read as a formula."""
    for text in figure.findobj(lambda artist: hasattr(artist, "set_parse_math")):
        if "$" in text.get_text():
            text.set_parse_math(False)
    return figure
