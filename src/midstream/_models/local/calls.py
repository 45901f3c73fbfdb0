"""From the text of a pass to deltas. The grammar has fixed that text's shape, so none of it is in doubt."""

from __future__ import annotations

import json

from midstream._core.model import CallDelta
from midstream._parsing.json_values import JsonEnd

OPENING, CLOSING = "<tool_call>[", "]</tool_call>"


def call_head(name: str) -> str:
    return f'{{"name": {json.dumps(name)}, "arguments": '


class CallReader:
    """Finds the arguments in a list of calls to one gadget."""

    def __init__(self, name: str) -> None:
        self.count = 0
        self._name = name
        self._between = ""
        self._end: JsonEnd | None = None

    def feed(self, text: str) -> list[CallDelta]:
        deltas = []
        while text:
            if self._end:
                end = self._end.feed(text)
                deltas.append(CallDelta(self.count, text[:end], self._name))
                if end is None:
                    break
                self._end, text = None, text[end:]
            self._between += text
            _, head, text = self._between.partition(call_head(self._name))
            if head:
                self._between, self._end = "", JsonEnd()
                self.count += 1
        return deltas
