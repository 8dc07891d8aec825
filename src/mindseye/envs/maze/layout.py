"""Maze layouts and their text format."""

from pathlib import Path
from typing import NamedTuple, NoReturn

import numpy as np

from mindseye.errors import MindseyeError
from mindseye.text_files import read_text

_MAX_CELLS_PER_SIDE = 64  # cells
_MAX_LAYOUT_COUNT = 256
_MAX_FILE_BYTES = 2**17

# The outward direction of each side of a cell, counterclockwise from +x.
SIDE_X = (1, 0, -1, 0)
SIDE_Y = (0, 1, 0, -1)


class Layout(NamedTuple):
    """The walls of a maze. Row 0 is the southernmost row, which is at the bottom of the text."""

    horizontal: np.ndarray
    """bool (rows + 1, columns): the wall south of each cell"""
    vertical: np.ndarray
    """bool (rows, columns + 1): the wall west of each cell"""

    def get_walled_sides(self) -> np.ndarray:
        """Return bool (rows, columns, 4): whether each side of each cell has a wall."""
        return np.stack([self.vertical[:, 1:], self.horizontal[1:], self.vertical[:, :-1], self.horizontal[:-1]], -1)

    def get_corner_posts(self) -> np.ndarray:
        """Return bool (rows + 1, columns + 1): whether a wall touches each grid corner."""
        horizontal = np.pad(self.horizontal, ((0, 0), (1, 1)))
        vertical = np.pad(self.vertical, ((1, 1), (0, 0)))
        return horizontal[:, 1:] | horizontal[:, :-1] | vertical[1:] | vertical[:-1]

    def find_largest_region(self) -> np.ndarray:
        """Return (cells, 2): the row and column of each cell in the largest connected component."""
        sides = self.get_walled_sides().tolist()
        unvisited = dict.fromkeys(np.ndindex(len(sides), len(sides[0])))
        largest: list[tuple[int, ...]] = []
        while unvisited:
            region = [unvisited.popitem()[0]]
            for row, column in region:
                for has_wall, x, y in zip(sides[row][column], SIDE_X, SIDE_Y, strict=True):
                    if not has_wall and (row + y, column + x) in unvisited:
                        del unvisited[row + y, column + x]
                        region.append((row + y, column + x))
            largest = max(largest, region, key=len)
        return np.array(sorted(largest))

    def to_text(self) -> str:
        """Return the canonical text form, which `parse_layout` accepts."""
        rows, columns = len(self.vertical), self.horizontal.shape[1]
        grid = np.full((2 * rows + 1, 2 * columns + 1), " ")
        grid[::2, ::2][self.get_corner_posts()] = "+"
        grid[::2, 1::2][self.horizontal] = "-"
        grid[1::2, ::2][self.vertical] = "|"
        return "".join("".join(line) + "\n" for line in grid[::-1])


def parse_layout(text: str, source: object = "the layout") -> Layout:
    """Parse a layout. Raises `MindseyeError` with `source`, the line and the column if `text` is invalid."""
    numbered_lines = [
        (line_number, line.rstrip()) for line_number, line in enumerate(text.splitlines(), 1) if line.strip()
    ]

    def raise_syntax_error(row: int, column: int, message: str) -> NoReturn:
        raise MindseyeError(f"{source}, line {numbered_lines[row][0]}, column {column + 1}: {message}")

    if not numbered_lines:
        raise MindseyeError(f"{source} is empty")
    height, width = len(numbered_lines), len(numbered_lines[0][1])
    if max(height, width) > 2 * _MAX_CELLS_PER_SIDE + 1:
        raise MindseyeError(
            f"{source} has {height // 2} x {width // 2} cells; expected at most {_MAX_CELLS_PER_SIDE} cells per side"
        )
    for row, (_, line) in enumerate(numbered_lines):
        for column, character in enumerate(line[:width].ljust(width)):
            wall_characters = (("+-|", "-"), ("|", ""))[row % 2][column % 2]
            if character not in wall_characters + " ":
                expected = f"{wall_characters[0]!r} or a space" if wall_characters else "a space"
                raise_syntax_error(row, column, f"found {character!r}; expected {expected}")
            is_outer_wall = (
                row in (0, height - 1)
                if wall_characters == "-"
                else wall_characters == "|" and column in (0, width - 1)
            )
            if is_outer_wall and character == " ":
                raise_syntax_error(row, column, f"the outer wall is open; expected {wall_characters!r}")
        if len(line) > width:
            raise_syntax_error(row, width, f"this line is longer than the first; expected at most {width} characters")
    if width < 3 or width % 2 == 0:
        raise_syntax_error(0, width, f"the top wall has {width} characters; expected an odd number, at least 3")
    if height < 3 or height % 2 == 0:
        raise_syntax_error(height - 1, 0, "the maze is not closed; expected a bottom wall below this line")
    grid = np.array([list(line.ljust(width)) for _, line in reversed(numbered_lines)])
    return Layout(grid[::2, 1::2] == "-", grid[1::2, ::2] == "|")


def read_layouts(paths: list[Path]) -> tuple[str, ...]:
    """Return the canonical text of each file in `paths`. Raises `MindseyeError` if one is invalid."""
    if len(paths) > _MAX_LAYOUT_COUNT:
        raise MindseyeError(f"layouts has {len(paths)} files; expected at most {_MAX_LAYOUT_COUNT}")
    return tuple(parse_layout(read_text(path, _MAX_FILE_BYTES), path).to_text() for path in paths)


def load_shipped_layouts() -> tuple[str, ...]:
    """Return the text of the small, medium and large layouts in this package."""
    return read_layouts([Path(__file__).parent / "layouts" / f"{name}.txt" for name in ("small", "medium", "large")])
