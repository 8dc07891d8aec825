"""Replacing the files of an earlier report, while keeping all other files."""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from mindseye.errors import MindseyeError
from mindseye.storage.files import write_atomically

PAGE_FILE = "report.html"
FILES_DIRECTORY = "report-files"
_INDEX_FILE = ".mindseye-report.json"
_PAGE_MARKERS = b'<link rel="icon" href="data:,">', FILES_DIRECTORY.encode()


def _check_replaceable(output_directory: Path) -> None:
    page_path = output_directory / PAGE_FILE
    files_directory = output_directory / FILES_DIRECTORY
    if page_path.exists():
        content = page_path.read_bytes()
        if not all(marker in content for marker in _PAGE_MARKERS):
            raise MindseyeError(f"{page_path} is not a mindseye report; choose another --out")
    elif files_directory.exists() and any(files_directory.iterdir()) and not (files_directory / _INDEX_FILE).exists():
        raise MindseyeError(f"{files_directory} is not part of a mindseye report; choose another --out")


@contextmanager
def stage_report_files(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary directory. On success, its files replace those that the previous report wrote.

    Raises `MindseyeError` if `output_directory` has a page or a files directory that no report wrote.
    """
    _check_replaceable(output_directory)
    files_directory = output_directory / FILES_DIRECTORY
    files_directory.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".partial.", dir=output_directory) as temporary_directory:
        yield Path(temporary_directory)
        new_files = list(Path(temporary_directory).iterdir())
        previous_names = []
        with suppress(FileNotFoundError, ValueError):
            previous_names = json.loads((files_directory / _INDEX_FILE).read_bytes())
        for path in list(files_directory.iterdir()):
            if path.name in previous_names:
                path.unlink()
        write_atomically(files_directory / _INDEX_FILE, json.dumps(sorted(path.name for path in new_files)).encode())
        for path in new_files:
            path.replace(files_directory / path.name)
