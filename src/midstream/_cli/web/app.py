"""The agent's routes: an `AgentApp` for its owner, whose turns the terminal's commands can see and undo."""

from copy import copy
from typing import Any

from midstream._cli.chat.saved import NoteTaker
from midstream._cli.checkpoints import Checkpoints
from midstream.integrations._web.ask import Ask, UserTurn
from midstream.integrations.ag_ui import AgentApp, Caller


class OwnersApp(AgentApp):
    _shows_errors = True  # whoever has the token started the server
    checkpoints: Checkpoints | None = None

    async def stream(self, ask: Ask, caller: Caller, *rest: Any) -> None:
        app = copy(self)  # with the same store and runs, and the hooks of this turn
        if self.checkpoints:
            chat, typed = self.chat(ask.thread, caller), ""
            notes: dict[str, Any] = {"model": str(self.agent.model), "completion": None}
            if ask.turns and isinstance(turn := ask.turns[-1], UserTurn):
                typed = next((part for part in turn.content if isinstance(part, str)), "(attachments)")
                if undone := (await chat._notes()).get("unsent"):  # what `midstream undo` has for the model
                    ask.turns = [*ask.turns[:-1], turn._replace(content=[undone, *turn.content])]
                    notes["unsent"] = None
            hooks = [self.checkpoints.turn(chat.id, typed), *self.agent.hooks, NoteTaker(chat, notes)]
            app.agent = self.agent.with_options(hooks=hooks)
        await AgentApp.stream(app, ask, caller, *rest)
