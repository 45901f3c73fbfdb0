"""As much of `io.StringIO` as `csv` needs: text that is either read by lines or written at its end."""

import re
from typing import Any


class StringIO:
    def __init__(self, initial_value: str = "", newline: str = "\n") -> None:
        if newline not in ("", "\n"):
            raise NotImplementedError("Translating newlines is not yet supported. Use str.replace")
        line = r"[^\n]*\n|[^\n]+" if newline else r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+"
        self._initial_value = initial_value
        self._lines = iter(re.findall(line, initial_value))
        self._written: list[str] = []

    def __iter__(self) -> Any:
        return self._lines

    def __enter__(self) -> Any:
        return self

    def __exit__(self, *error: Any) -> None:
        pass

    def readline(self) -> str:
        return next(self._lines, "")

    def read(self) -> str:
        return "".join(self._lines)

    def write(self, text: str) -> int:
        if self._initial_value:
            raise NotImplementedError("Writing over text is not yet supported. Write to a new StringIO()")
        self._written.append(text)
        return len(text)

    def getvalue(self) -> str:
        return self._initial_value + "".join(self._written)
