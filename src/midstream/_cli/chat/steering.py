"""Messages that are typed during a run."""

import re
from contextlib import nullcontext
from typing import Any

from midstream import Event, GadgetCall, Hook, MidstreamError, Request, Run
from midstream._cli.chat.mentions import mentioned
from midstream._cli.display.keyboard import Keyboard
from midstream._cli.display.run_view import RunView

# A message may begin with a path, such as /etc/hosts.
COMMAND = re.compile(r"(/\w[\w:.-]*(?=\s|\Z)|!(?= *\S))\s*(.*)", re.DOTALL)


class Steering(Hook):
    """They wait with the keyboard until a step ends. Until then they are the person's, to be given back."""

    def __init__(self, keyboard: Keyboard, view: RunView) -> None:
        self._keyboard, self._view = keyboard, view
        self._is_stopped = False

    def around(self, work: Run[Any] | Request | GadgetCall) -> nullcontext[None]:
        if isinstance(work, Run):
            self._run = work
        return nullcontext()

    def on_event(self, event: Event) -> None:
        if event.type == "step_finish" and not self._is_stopped:
            for line in self._messages():
                try:
                    self._run.send([*mentioned(line).values(), line])
                except MidstreamError:  # the run is ending, or a file is bad: the chat takes the line up
                    return
                self._keyboard.waiting.remove(line)
                self._view.unread.append(line)
        elif event.type == "finish" and event.result.stop_reason in ("cancelled", "error"):
            keyboard, unsent = self._keyboard, self._messages()
            keyboard.waiting = [line for line in keyboard.waiting if line not in unsent]
            keyboard.draft = "\n".join(filter(None, (*unsent, keyboard.draft)))

    def stop(self, run: Run[Any]) -> None:
        self._is_stopped = True
        run.cancel()

    def _messages(self) -> list[str]:
        return [line for line in self._keyboard.waiting if not COMMAND.fullmatch(line)]
