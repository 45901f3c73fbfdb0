"""The agent that works in this folder, built from the settings. It knows nothing of a terminal."""

import os
import sys
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, redirect_stdout
from pathlib import Path
from typing import TYPE_CHECKING

from midstream import Agent, Gadget
from midstream._cli.agent.added_gadgets import AddedGadgets, Offered
from midstream._cli.agent.gadget_files import load_gadgets
from midstream._cli.agent.mcp_servers import McpServers, TrustQuestion
from midstream._cli.agent.system_prompt import system_prompt
from midstream._cli.approval.policy import Policy
from midstream._cli.approval.rules import globs, read_rules
from midstream._cli.folders import config_path, data_folder
from midstream._cli.process.lifecycle import warn
from midstream._cli.settings import Settings, is_embedded
from midstream._cli.setup import Setup
from midstream.gadgets import AskUser, WebSearch, Workspace

if TYPE_CHECKING:
    from midstream.gadgets._background import BackgroundCommands

_PAGE_CHARACTERS, _EMBEDDED_PAGE_CHARACTERS = 16_000, 6_000
# The default embedded model chooses worse among more gadgets, and reads each one slowly.
_NOT_FOR_THE_EMBEDDED_MODEL = ("SearchFiles", "ReadCommand", "StopCommand")
_OFFERED_AT_TIMES = ("AskUser", "FindGadgets", "ReadResult", "RunScript", "UseSkill", "WebSearch")


@asynccontextmanager
async def open_coding_agent(
    settings: Settings, *, can_ask: bool, trusts: TrustQuestion | None = None, is_chat: bool = False
) -> AsyncIterator["CodingAgent"]:
    """Its MCP servers and background commands last as long as the block, and gadgets print to stderr.

    Args:
        can_ask: Whether a person can answer the model's questions.
        trusts: Asks whether to start the servers of the project's .mcp.json. Without it, none starts.
        is_chat: A server of the config's that does not start is then a warning, and no failure.
    """
    async with AsyncExitStack() as stack:
        stack.enter_context(redirect_stdout(sys.stderr))
        coding = CodingAgent(settings, stack, can_ask=can_ask)
        for problem in coding.setup.problems:
            warn(problem)
        await coding.servers.start(trusts, is_chat=is_chat)
        coding.background = await stack.enter_async_context(coding.workspace.keep_commands())
        names = [gadget.name for gadget in await coding.gadgets()]
        if not coding.servers.problems:  # otherwise a rule may name a tool of the server that is missing
            coding.policy.require_matches([*names, *_OFFERED_AT_TIMES])
        yield coding


def workspace_here(settings: Settings, *, ask_outside: bool) -> Workspace:
    private = [Path(os.path.realpath(path)) for path in (config_path(), data_folder())]
    return Workspace(
        Path.cwd(),
        sandbox=settings.sandbox,
        network=settings.network,
        pass_env=settings.pass_env,
        allow_read=globs(read_rules(settings, "allow")),
        deny=globs(read_rules(settings, "deny")),
        ask_outside=ask_outside,
        is_secret=lambda path: any(map(path.is_relative_to, private)),  # tokens, and other chats
    )


class CodingAgent:
    background: "BackgroundCommands"

    def __init__(self, settings: Settings, stack: AsyncExitStack, *, can_ask: bool) -> None:
        self.settings, self.is_planning = settings, settings.plan
        self.workspace = workspace_here(settings, ask_outside=True)
        allowed, denied = read_rules(settings, "allow"), read_rules(settings, "deny")
        self.policy = Policy(self.workspace, allowed, denied, yes=settings.yes)
        self.setup = Setup.load(self.workspace.withholds)
        self.servers = McpServers(settings, stack)
        self._own = load_gadgets(settings.gadgets)
        # A user's gadget takes the place of the built-in of its name.
        replaced = {gadget.name for gadget in self._own}
        built_in = (*self.workspace, *self.setup.skills, *([AskUser] if can_ask else []))
        self._built_in = [gadget for gadget in built_in if gadget.name not in replaced]

    async def gadgets(self) -> Sequence[Gadget]:
        """All that there are now, whatever the rules and the model."""
        return [*self._built_in, *await self._added(lambda gadget: gadget).current()]

    async def on(self, model: str | None) -> Agent:
        """The agent on this model, or else on the default. A call that needs a person pauses its run."""
        agent = await self.settings.connected_agent(model)
        self.workspace.page_size = _EMBEDDED_PAGE_CHARACTERS if is_embedded(agent) else _PAGE_CHARACTERS
        left_out = _NOT_FOR_THE_EMBEDDED_MODEL if agent.model == "local" else ()
        built_in = [self._offered(gadget) for gadget in self._built_in if gadget.name not in left_out]
        added = self._added(self._offered, defer_for=agent)
        await added.current()
        return agent.with_options(
            gadgets=[*filter(None, built_in), added],
            system_prompt=system_prompt(
                self.settings.system,
                self.setup.notes.prompt,
                is_embedded=is_embedded(agent),
                is_planning=self.is_planning,
            ),
            scripts=self.settings.scripts and not self.policy.denies_gadget("RunScript"),
            hooks=[self.policy, self.setup.notes],
            approve=self.policy.approve,
        )

    def _added(self, offered: Offered, defer_for: Agent | None = None) -> AddedGadgets:
        taken = {gadget.name for gadget in self._built_in}
        return AddedGadgets(self._own, self.servers, taken, offered, defer_for)

    def _offered(self, gadget: Gadget) -> Gadget | None:
        if isinstance(gadget, WebSearch):  # the provider runs it unasked, so to deny it is not to offer it
            return None if self.policy.denies_gadget(gadget.name) else gadget
        if self.is_planning and not (gadget.read_only or gadget is AskUser):
            return None
        return self.policy.guarded(gadget)
