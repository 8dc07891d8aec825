"""The package's logger. It writes INFO and above to stderr, and `logging.getLogger("mindseye")` configures it."""

import logging
import sys


class _StderrHandler(logging.Handler):
    """Looks `sys.stderr` up for each record, because a study redirects it to each run's log file."""

    def emit(self, record: logging.LogRecord) -> None:
        print(self.format(record), file=sys.stderr)


logger = logging.getLogger("mindseye")
logger.setLevel(logging.INFO)
logger.addHandler(_StderrHandler())
logger.propagate = False
