"""Undo and redo, in a chat and from the shell."""

import sys
from contextlib import aclosing
from pathlib import Path

from rich.text import Text

from midstream import UsageError
from midstream._cli.chat.saved import Chats, SavedChat
from midstream._cli.checkpoints import Checkpoints
from midstream._cli.checkpoints.plan import Direction
from midstream._cli.display.calls import diff_lines
from midstream._cli.display.keyboard import Keyboard
from midstream._cli.display.screen import Screen
from midstream._cli.folders import data_folder
from midstream._cli.process.lifecycle import Code, warn
from midstream._cli.text import visible


def checkpoints_here() -> Checkpoints:
    return Checkpoints(Path.cwd(), data_folder() / "checkpoints", warn)


async def from_the_shell(direction: Direction, id: str | None, *, force: bool) -> Code:
    screen = Screen(sys.stdout, live=False)
    keyboard = Keyboard() if screen.can_ask else None
    async with aclosing(Chats()) as chats, aclosing(checkpoints_here()) as checkpoints:
        chat = await chats.find(id, with_completions=False)
        if chat is None:
            raise UsageError(f"This folder has no chat, so there is nothing to {direction}.")
        is_done = await step(direction, checkpoints, chat, screen, keyboard, force=force)
    return Code.DONE if is_done else Code.FAILED


async def step(
    direction: Direction,
    checkpoints: Checkpoints,
    chat: SavedChat,
    screen: Screen,
    keyboard: Keyboard | None,
    *,
    force: bool = False,
) -> bool:
    """Go one turn back or forward. False if it was not done."""
    plan = await checkpoints.plan(chat.id, direction)
    if plan is None:
        screen.say(f"There is nothing to {direction} in this chat.")
        return False
    for line in plan.describe():
        screen.say(line)
    if plan.conflicts and not force:
        screen.print(diff_lines(plan.conflict_diff))
        if not (keyboard and await keyboard.confirm(f"Overwrite that, and {direction}?", screen)):
            screen.say("Nothing was changed." + ("" if keyboard else " --force goes ahead."))
            return False
    screen.print(Text(visible(await checkpoints.apply(plan))))
    await chat.add_note(plan.note)
    return True
