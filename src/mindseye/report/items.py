"""The items of a report. Each table, plot and video is also saved as a file."""

import base64
import csv
import io
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from matplotlib.figure import Figure
from PIL import Image

from mindseye.envs.definition import ReportLabels
from mindseye.rollout.video import open_video_writer

_LATEX_ESCAPES = {character: "\\" + character for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "±": r"$\pm$",
    "\n": " ",
}


class ReportItem(NamedTuple):
    """One titled element of the page."""

    kind: str
    """table, plot, video, control or note. It selects how `page.html` renders `content`."""
    title: str
    caption: str
    content: Any


class Plot(NamedTuple):
    """A figure, with the header and the records of its CSV file."""

    figure: Figure
    columns: Sequence[str]
    data: Iterable[Sequence[Any]]


def _encode_data_url(media_type: str, data: bytes) -> str:
    return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


def encode_image_url(pixels: np.ndarray) -> str:
    """Return uint8 `pixels` (height, width, 3) as a JPEG data URL."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "jpeg", quality=90, subsampling=0)
    return _encode_data_url("image/jpeg", file.getvalue())


def _escape_formula(value: Any) -> Any:
    """Prefix a quote to a string that a spreadsheet would evaluate as a formula."""
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def write_csv(path: Path, columns: Sequence[str], data: Iterable[Iterable[Any]]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([columns, *(map(_escape_formula, row) for row in data)])


def _write_video(path: Path, frames: Iterable[np.ndarray], fps: float) -> str:
    """Return the video as a data URL."""
    with open_video_writer(path, fps) as add_frame:
        for frame in frames:
            add_frame(frame)
    return _encode_data_url("video/mp4", path.read_bytes())


class ReportSection:
    """An ordered list of items, usually of one environment.

    Each item's files are written to `directory` as `PREFIX-NAME.*`. Videos are encoded on `thread_pool`.
    """

    def __init__(self, directory: Path, prefix: str, thread_pool: Executor, labels: ReportLabels | None = None) -> None:
        self._references = labels.thesis_references if labels else {}
        self._directory = directory
        self._prefix = prefix
        self._thread_pool = thread_pool
        self.items: list[ReportItem] = []
        self._deferred: list[tuple[int, Callable[[], None]]] = []

    def defer_items(self, add_items: Callable[[], None]) -> None:
        """Reserve this position for `add_items`, which `resolve_deferred_items` calls and which may block."""
        self._deferred.append((len(self.items), add_items))

    def resolve_deferred_items(self) -> None:
        """Insert the deferred items at their reserved positions."""
        immediate_items = self.items
        self.items = []
        start = 0
        for position, add_items in self._deferred:
            self.items += immediate_items[start:position]
            add_items()
            start = position
        self.items += immediate_items[start:]
        self._deferred = []

    def _format_title(self, name: str, title: str) -> str:
        """Return `title` with the thesis' figure or video that corresponds to the item `name`, if there is one."""
        reference = self._references.get(name.partition("-")[0])
        return f"{title} ({reference})" if reference else title

    def _get_path(self, name: str) -> Path:
        return self._directory / f"{self._prefix}-{name}"

    def add_table(self, name: str, title: str, caption: str, rows: list[list[str]]) -> None:
        """Add a table whose header is `rows[0]`, and save it as LaTeX."""
        lines = [" & ".join(cell.translate(str.maketrans(_LATEX_ESCAPES)) for cell in row) + r" \\" for row in rows]
        begin = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
        latex = [begin, r"\hline", lines[0], r"\hline", *lines[1:], r"\hline", r"\end{tabular}", ""]
        self._get_path(f"{name}.tex").write_text("\n".join(latex), encoding="utf-8")
        self.add_item("table", title, caption, rows)

    def add_plot(self, name: str, title: str, caption: str, plot: Plot) -> None:
        """Embed `plot` as SVG, and save it as PDF and CSV."""
        plot.figure.savefig(self._get_path(f"{name}.pdf"))
        write_csv(self._get_path(f"{name}.csv"), plot.columns, plot.data)
        svg_file = io.BytesIO()
        plot.figure.savefig(svg_file, format="svg")
        url = _encode_data_url("image/svg+xml", svg_file.getvalue())
        self.add_item("plot", self._format_title(name, title), caption, url)

    def add_video(self, name: str, title: str, caption: str, frames: Iterable[np.ndarray], fps: float) -> None:
        """Encode `frames` as MP4 in the background, and add the video as a deferred item."""
        url_future = self._thread_pool.submit(_write_video, self._get_path(f"{name}.mp4"), frames, fps)
        self.defer_items(lambda: self.add_item("video", self._format_title(name, title), caption, url_future.result()))

    def add_item(self, kind: str, title: str, caption: str, content: Any = None) -> None:
        self.items.append(ReportItem(kind, title, caption, content))
