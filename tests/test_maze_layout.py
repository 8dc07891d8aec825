import numpy as np
import pytest

from mindseye import MindseyeError
from mindseye.envs.maze.generator import MAZE_SIZES, generate_layout
from mindseye.envs.maze.layout import load_shipped_layouts, parse_layout, read_layouts

LAYOUT_TEXT = "+-+-+\n| | |\n+ + +\n|   |\n+-+-+\n"


def test_last_line_is_south_wall():
    assert parse_layout(LAYOUT_TEXT).vertical.tolist() == [[True, False, True], [True, True, True]]
    assert parse_layout(LAYOUT_TEXT).to_text() == LAYOUT_TEXT


@pytest.mark.parametrize(
    "data",
    [
        b"\xef\xbb\xbf" + LAYOUT_TEXT.replace("\n", "\r\n").encode(),
        ("\n\n" + LAYOUT_TEXT.replace("\n", " \t\n\n")).encode(),
        LAYOUT_TEXT.rstrip().encode(),
        b"-----\n| | |\n|   |\n|   |\n-----\n",
    ],
)
def test_layout_file_accepts_bom_crlf_and_whitespace_variants(tmp_path, data):
    (tmp_path / "maze.txt").write_bytes(data)
    assert read_layouts([tmp_path / "maze.txt"]) == (LAYOUT_TEXT,)


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        ("\n" + LAYOUT_TEXT.replace("| | |", "|x| |"), "line 3, column 2: found 'x'"),
        (LAYOUT_TEXT.replace("| | |", "| - |"), "line 2, column 3: found '-'"),
        (LAYOUT_TEXT.replace("|   |", "|"), "line 4, column 5: the outer wall is open"),
        (LAYOUT_TEXT.replace("|   |", "    |"), "line 4, column 1: the outer wall is open"),
        ("+ +-+" + LAYOUT_TEXT[5:], "line 1, column 2: the outer wall is open"),
        (LAYOUT_TEXT[:18], "line 3, column 2: the outer wall is open"),
        (LAYOUT_TEXT[:24], "line 4, column 1: the maze is not closed"),
        (LAYOUT_TEXT.replace("|   |", "|   | |"), "line 4, column 6: this line is longer"),
        ("+-+-\n|\n+-+-\n", "line 1, column 5"),
        ("+-+\n", "line 1, column 1: the maze is not closed"),
        (" \n", "empty"),
        ("+-" * 65 + "+\n", "64 cells"),
    ],
)
def test_invalid_layout_error_includes_line_and_column(text, expected_message):
    with pytest.raises(MindseyeError, match=expected_message):
        parse_layout(text)


def test_corrupted_layout_parses_as_closed_maze_or_raises():
    rng = np.random.default_rng(0)
    accepted_count = 0
    for _ in range(2000):
        characters = list(LAYOUT_TEXT)
        for index in rng.integers(len(LAYOUT_TEXT), size=2):
            characters[index] = rng.choice([*"+-| \nx", ""])
        try:
            layout = parse_layout("".join(characters))
        except MindseyeError:
            continue
        accepted_count += 1
        assert layout.horizontal[[0, -1]].all() and layout.vertical[:, [0, -1]].all()
    assert accepted_count > 20


def test_largest_region_excludes_enclosed_cells():
    assert parse_layout("+-+-+-+\n| |   |\n+-+-+-+").find_largest_region().tolist() == [[0, 1], [0, 2]]


def assert_valid_maze(layout, column_count, row_count):
    assert len(layout.find_largest_region()) == column_count * row_count
    assert layout.get_walled_sides().shape == (row_count, column_count, 4)
    assert not layout.get_corner_posts().all(), "expected at least one room"
    assert (layout.get_walled_sides().sum(-1) == 3).any(), "expected at least one dead end"


def test_shipped_and_generated_mazes_are_connected_with_rooms_and_dead_ends():
    for text, size in zip(load_shipped_layouts(), MAZE_SIZES, strict=True):
        assert_valid_maze(parse_layout(text), *size)
    texts = [generate_layout(np.random.default_rng(seed), *MAZE_SIZES[seed % 3]).to_text() for seed in range(90)]
    for seed, text in enumerate(texts):
        assert_valid_maze(parse_layout(text), *MAZE_SIZES[seed % 3])
    assert len(set(texts)) == 90 and generate_layout(np.random.default_rng(0), *MAZE_SIZES[0]).to_text() == texts[0]
