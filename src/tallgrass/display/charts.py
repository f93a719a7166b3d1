"""The kinds of chart. Each holds its numbers, and draws them on Matplotlib's axes."""

import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tallgrass.display.tables import cell_text

MOST_NAMES = 20
_NAME_LETTERS, _TICK_LETTERS = 120, 28


def label(value: object) -> str:
    """A user's name as text. Matplotlib would read what stands between dollar signs as a formula."""
    text = cell_text(str(value))
    half = _NAME_LETTERS // 2
    return (text if len(text) <= _NAME_LETTERS else f"{text[:half]}…{text[-half:]}").replace("$", r"\$")


def wrap(text: str, letters: int) -> str:
    """Text that has been through `label`, on lines of up to so many letters."""
    return textwrap.fill(text.replace(r"\$", "$"), letters).replace("$", r"\$")


@dataclass(frozen=True)
class Chart:
    """Any name of the user's in `title`, `x` and `y` has been through `label`."""

    title: str
    x: str
    y: str

    @property
    def lines_of_names(self) -> int:
        """Those down its side, which it must be tall enough for."""
        return 0

    def draw(self, axes: Any) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class Curve(Chart):
    """`values` at the whole numbers from `first` on. `mark` is a level to show."""

    values: Any
    log: bool = False
    mark: float | None = None
    first: int = 1

    def draw(self, axes: Any) -> None:
        axes.plot(
            self.first + np.arange(len(self.values)),
            self.values,
            marker="o" if len(self.values) <= 60 else "",
            ms=4,
        )
        axes.locator_params(axis="x", integer=True, min_n_ticks=1)
        if self.mark is not None:
            axes.axhline(self.mark, color="C3", ls="--", lw=1)
        if self.log and np.any(self.values > 0):
            axes.set_yscale("log", nonpositive="mask")


@dataclass(frozen=True)
class Paths(Chart):
    """`lines`, a row each, at falling `places` on a logarithmic axis. One line may have `margins`."""

    places: Any
    lines: Any
    mark: float
    margins: Any = None

    def draw(self, axes: Any) -> None:
        axes.semilogx(self.places, self.lines.T, lw=1, marker="o" if len(self.places) < 10 else "")
        if self.margins is not None:
            bounds = self.lines[0] - self.margins, self.lines[0] + self.margins
            axes.fill_between(self.places, *bounds, color="C0", alpha=0.2, lw=0)
        axes.axvline(self.mark, color="grey", ls="--", lw=1)
        axes.invert_xaxis()


@dataclass(frozen=True)
class Points(Chart):
    """Two columns of `points`, coloured by `groups`, with closed `outlines` over them."""

    points: Any
    groups: Any = None
    outlines: Sequence[Any] = ()

    def draw(self, axes: Any) -> None:
        colours = "C0" if self.groups is None else [f"C{group}" for group in self.groups]
        axes.scatter(
            *self.points.T,
            s=7 if len(self.points) > 300 else 22,
            c=colours,
            alpha=0.5,
            linewidths=0,
            rasterized=True,
        )
        for at, outline in enumerate(self.outlines):
            axes.plot(*outline.T, color=f"C{at}")


@dataclass(frozen=True)
class Histogram(Chart):
    values: Any
    marks: Mapping[str, Sequence[float]] = field(default_factory=dict)

    def draw(self, axes: Any) -> None:
        values = np.asarray(self.values, float)[np.isfinite(self.values)]
        levels, counts = np.unique(values, return_counts=True)
        if len(levels) < 2 or (np.ptp(levels) <= 60 and not (levels % 1).any()):
            axes.bar(levels, counts)
        else:
            # From the least value, so that a narrow range far from zero can still be cut into bins.
            counts, edges = np.histogram(values - levels[0], min(50, 2 + int(len(values) ** 0.5)))
            axes.stairs(counts, edges + levels[0], fill=True)
        for name, places in self.marks.items():
            for at, place in enumerate(places):
                axes.axvline(place, color="C3", ls="--", lw=1, label=None if at else name)
            axes.legend(loc="upper right")


@dataclass(frozen=True)
class Bars(Chart):
    """The first of the named `values`, from the top down. With `bounds`, as points with intervals."""

    names: Sequence[Any]
    values: Any
    bounds: Any = None

    @property
    def lines_of_names(self) -> int:
        ticks = self._wrap_names()
        return len(ticks) * max((each.count("\n") + 1 for each in ticks), default=0)

    def _wrap_names(self) -> list[str]:
        return [wrap(label(self.names[at]), _TICK_LETTERS) for at in range(min(len(self.values), MOST_NAMES))]

    def draw(self, axes: Any) -> None:
        places = np.arange(min(len(self.values), MOST_NAMES))
        if self.bounds is None:
            axes.barh(places, self.values[places])
        else:
            axes.hlines(places, *self.bounds[places].T, lw=2)
            axes.plot(self.values[places], places, "o", ms=4)
            axes.axvline(0, color="grey", lw=1)
        axes.set_yticks(places, self._wrap_names())
        axes.set_ylim(len(places) - 0.3, -0.7)
        if len(places) < len(self.values):
            axes.set_ylabel(f"{len(places)} of {len(self.values):,}")


@dataclass(frozen=True)
class Heat(Chart):
    """Signed `values`, red above zero and blue below, at full colour from `reach` on."""

    values: Any
    reach: float | None = None

    def draw(self, axes: Any) -> None:
        values = self.values[:: 1 + len(self.values) // 500, :: 1 + self.values.shape[1] // 500]
        reach = self.reach or float(np.nan_to_num(np.abs(values)).max()) or 1.0
        extent = (-0.5, self.values.shape[1] - 0.5, len(self.values) - 0.5, -0.5)
        image = axes.imshow(
            values, "RdBu_r", vmin=-reach, vmax=reach, aspect="auto", interpolation="nearest", extent=extent
        )
        axes.set_facecolor("darkgrey")
        axes.grid(False)
        axes.locator_params(integer=True, min_n_ticks=1)
        axes.figure.colorbar(image, ax=axes, pad=0.02)


@dataclass(frozen=True)
class SpatialMap(Chart):
    """Signed `values`, each at its place `east` and `north`."""

    values: Any
    east: Any
    north: Any

    def draw(self, axes: Any) -> None:
        some = tuple(slice(None, None, 1 + size // 500) for size in self.values.shape)
        reach = float(np.nan_to_num(np.abs(self.values)).max()) or 1.0
        mesh = axes.pcolormesh(
            self.east[some],
            self.north[some],
            self.values[some],
            cmap="RdBu_r",
            vmin=-reach,
            vmax=reach,
            shading="nearest",
            rasterized=True,
        )
        axes.set_facecolor("darkgrey")
        axes.grid(False)
        axes.figure.colorbar(mesh, ax=axes, pad=0.02)


@dataclass(frozen=True)
class Bands(Chart):
    """Many `series`, a row each, at the `times`: their middle 90% and 50%, their median, and two of them."""

    times: Any
    series: Any

    def draw(self, axes: Any) -> None:
        """Nothing is drawn across a NaN."""
        low, lower, median, upper, high = np.quantile(self.series, [0.05, 0.25, 0.5, 0.75, 0.95], axis=0)
        for band in ((low, high), (lower, upper)):
            axes.fill_between(self.times, *band, color="C0", alpha=0.25, lw=0)
        for colour, series in zip(("C1", "C2"), self.series, strict=False):
            axes.plot(self.times, series, color=colour, lw=0.4, alpha=0.6)
        axes.plot(self.times, median, color="C0")


@dataclass(frozen=True)
class Envelope(Chart):
    """`values` at the `places`, which should stay from `low` to `high`."""

    places: Any
    values: Any
    low: Any
    high: Any

    def draw(self, axes: Any) -> None:
        is_inside = np.all((self.low <= self.values) & (self.values <= self.high))
        axes.fill_between(self.places, self.low, self.high, color="C0", alpha=0.2, lw=0)
        axes.plot(self.places, self.values, color="C0" if is_inside else "C3")
