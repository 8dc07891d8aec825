"""Reading user-supplied text files, with a size limit."""

from pathlib import Path

from mindseye.errors import MindseyeError


def read_text(path: Path, max_bytes: int) -> str:
    """Return the text without a byte order mark. Raises `MindseyeError` if it is missing, too large or not UTF-8."""
    if not path.is_file():
        raise MindseyeError(f"{path} does not exist or is not a file")
    if (byte_count := path.stat().st_size) > max_bytes:
        raise MindseyeError(f"{path} has {byte_count:,} bytes; expected at most {max_bytes // 1024} KiB")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise MindseyeError(f"{path} is not UTF-8 text; save it as UTF-8") from None
