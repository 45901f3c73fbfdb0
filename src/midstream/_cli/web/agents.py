"""The agent that the page talks to: the coding agent, or one from the user's own file."""

import asyncio
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from midstream import Agent, GadgetCall, GadgetError, UsageError
from midstream._cli.agent.coding_agent import CodingAgent, open_coding_agent
from midstream._cli.agent.gadget_files import loaded
from midstream._cli.process.lifecycle import warn
from midstream._cli.settings import load_settings, names_a_file
from midstream._cli.setup import McpFile
from midstream.gadgets import Workspace

Detail = dict[str, str | None]


@dataclass(frozen=True)
class Served:
    """`name` also tells its chats from those of other folders and agents."""

    agent: Agent
    name: str
    describe: Callable[[GadgetCall], Awaitable[Detail]]


@asynccontextmanager
async def coding_agent(flags: Mapping[str, Any]) -> AsyncIterator[Served]:
    async with open_coding_agent(
        load_settings(flags), can_ask=True, trusts=_untrusted, is_chat=True
    ) as coding:
        yield Served(await coding.on(None), str(Path.cwd()), partial(_describe_for_coding, coding))


def own_agent(source: str, model: str | None) -> Served:
    """`source` is FILE.py or MODULE, with :NAME after it unless it has just one agent."""
    with loaded(source, "an agent") as (module, name):
        agents = {key: value for key, value in vars(module).items() if isinstance(value, Agent)}
        if not agents:
            raise UsageError("It has none. Put one in a variable, as in `agent = Agent(...)`.")
        if not name and len(agents) > 1:
            raise UsageError(f"It has {', '.join(agents)}. Name one, as in {source}:{[*agents][-1]}.")
        name = name or next(iter(agents))
        if name not in agents:
            raise UsageError(f"{name} is no Agent. Name {' or '.join(agents)}.")
    # As under `python FILE`, a gadget can import the file's neighbours when it is called.
    if names_a_file(source):
        sys.path.append(str(Path(str(module.__file__)).parent))
    agent = agents[name].with_model(model) if model else agents[name]
    return Served(agent, f"{module.__file__}:{name}", partial(_describe_for_own, agent))


async def _untrusted(file: McpFile) -> bool:
    """Only asked of a file that nobody has trusted yet."""
    warn(f"The servers of {file.path.name} are not started. Trust it in `midstream agent`, or add --mcp.")
    return False


async def _describe_for_coding(coding: CodingAgent, call: GadgetCall) -> Detail:
    is_built_in = coding.policy.is_built_in(call)
    question = coding.policy.question(call, is_built_in=is_built_in)
    return await _detail(
        call, coding.workspace if is_built_in else None, question.warning if question else ""
    )


async def _describe_for_own(agent: Agent, call: GadgetCall) -> Detail:
    owners = (getattr(g.execute, "__self__", None) for g in agent.gadgets if g.name == call.gadget_name)
    workspace = next((owner for owner in owners if isinstance(owner, Workspace)), None)
    return await _detail(call, workspace, str((workspace and workspace.caution(call)) or ""))


async def _detail(call: GadgetCall, workspace: Workspace | None, warning: str) -> Detail:
    # A sub-agent's gadget of the same name may write elsewhere. A script's calls have numbers for ids.
    is_ours = all(part.isdigit() for part in call.invocation_id.split("/")[1:])
    try:
        diff = await asyncio.to_thread(workspace.preview, call) if workspace and is_ours else None
    except GadgetError as error:
        return {"warning": f"{warning} On the files as they are now, this would fail: {error}".lstrip()}
    return {"diff": diff, "warning": warning}
