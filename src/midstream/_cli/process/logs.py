"""The library's log as people read it: a warning is one line, and a long wait shows its progress."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_PROGRESS = "midstream.progress"
_SECONDS_BETWEEN_LINES = 5


class Log(logging.Handler):
    """With `is_drawn`, someone draws `progress`, the latest record of a stage. Otherwise it is said."""

    def __init__(
        self, say: Callable[[str], object], *, verbose: bool = False, is_drawn: bool = False
    ) -> None:
        super().__init__()
        self.progress: logging.LogRecord | None = None
        self._say, self._verbose, self._is_drawn = say, verbose, is_drawn
        self._stages: set[str] = set()
        self._said_at = 0.0

    @contextmanager
    def attached(self) -> Iterator[None]:
        logging.getLogger(_PROGRESS).setLevel(logging.INFO)
        logger = logging.getLogger("midstream")
        before, logger.handlers, logger.propagate = logger.handlers, [self], False
        try:
            yield
        finally:
            logger.handlers = before

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == _PROGRESS:
            self.progress = None if vars(record)["finished"] else record
            stage, now = vars(record)["stage"], time.monotonic()
            is_due = stage not in self._stages or now - self._said_at >= _SECONDS_BETWEEN_LINES
            if self.progress and is_due and not self._is_drawn:
                self._stages.add(stage)
                self._said_at = now
                self._say(record.getMessage())
        elif record.exc_info and record.name == "midstream.gadget":
            if self._verbose:  # the call's own line already has the error
                self._say(self.format(record))
        elif record.levelno >= logging.WARNING:
            self._say(" ".join(record.getMessage().split()))
