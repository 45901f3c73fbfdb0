"""The commands and their flags."""

import os
from collections.abc import Coroutine
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option, Typer

from midstream._cli.hints import HintedCommand, HintedGroup

_STYLE: dict[str, Any] = {
    "no_args_is_help": True,
    "rich_markup_mode": None,
    "pretty_exceptions_enable": False,
    "context_settings": {"help_option_names": ["-h", "--help"], "max_content_width": 100},
}

Work = Coroutine[Any, Any, int]  # what a command gives to be run, which in turn gives the exit code


def _execute(work: Work, **root_flags: Any) -> None:
    from midstream._cli.process.lifecycle import execute

    execute(work)


app = Typer(cls=HintedGroup, result_callback=_execute, **_STYLE)
gadget_app = Typer(help="Look at a gadget, or try one with no model.", **_STYLE)
app.add_typer(gadget_app, name="gadget")
chats_app = Typer(help="List, export or delete this folder's chats.", **_STYLE)
app.add_typer(chats_app, name="chats")
mcp_app = Typer(help="Offer gadgets to other programs over MCP, or log in to a server.", **_STYLE)
app.add_typer(mcp_app, name="mcp")


def _setting(*flags: str, metavar: str, help: str) -> Any:
    """A flag that a variable or the config file can stand in for."""
    variable = "MIDSTREAM_" + flags[0].removeprefix("--").replace("-", "_").upper()
    return Option(*flags, metavar=metavar, help=help, envvar=variable, show_envvar=False)


# Arguments are described in their command's own words: the list of them would show Python's types.
Words = Annotated[list[str] | None, Argument(metavar="PROMPT", hidden=True)]
Model = Annotated[
    str | None, _setting("--model", "-m", metavar="NAME", help="An alias, provider:model or local.")
]
System = Annotated[str | None, _setting("--system", "-s", metavar="TEXT", help="The system prompt.")]
Protocol = Annotated[
    str | None, _setting("--protocol", metavar="NAME", help="How calls are written: auto, blocks or native.")
]
MaxSteps = Annotated[
    int | None, _setting("--max-steps", metavar="N", help="How many replies may make calls. 20 unless given.")
]
MaxCost = Annotated[
    float | None, _setting("--max-cost", metavar="USD", help="Stop a run once it has spent this much.")
]
Reasoning = Annotated[
    str | None, _setting("--reasoning", metavar="EFFORT", help="Such as low or high, or a number of tokens.")
]
Images = Annotated[
    list[str] | None, Option("--image", "-i", metavar="FILE", help="Attach an image file or URL. Repeatable.")
]
Schema = Annotated[
    str | None, Option("--schema", metavar="FILE", help="Answer with JSON that fits this JSON Schema.")
]
Sources = Annotated[
    list[str] | None,
    Option(
        "--gadget",
        "-g",
        metavar="SOURCE",
        help="Add gadgets: FILE.py, MODULE[:NAME] or WebSearch. Repeatable.",
    ),
]
Servers = Annotated[
    list[str] | None,
    Option(
        "--mcp", metavar="SERVER", help="Add MCP tools: a quoted command, a URL or .mcp.json. Repeatable."
    ),
]
Yes = Annotated[bool, Option("--yes", "-y", help="Approve every call, other than to read a secret.")]
Json = Annotated[bool, Option("--json", help="Write each event as a line of JSON.")]
Allow = Annotated[
    list[str] | None,
    Option("--allow", metavar="RULE", help="Approve a gadget, a path or glob, or a command. Repeatable."),
]
Deny = Annotated[
    list[str] | None, Option("--deny", metavar="RULE", help="Deny them, even with --yes. Repeatable.")
]
PassEnv = Annotated[
    list[str] | None,
    Option("--pass-env", metavar="NAME", help="Give commands a variable that looks secret. Repeatable."),
]
Plan = Annotated[bool, Option("--plan", help="Only read and search, and answer with a plan.")]
Force = Annotated[bool, Option("--force", help="Go ahead even over edits that were made since.")]
ChatId = Annotated[str | None, Argument(metavar="ID", hidden=True)]
FailOnDeny = Annotated[bool, Option("--fail-on-deny", help="Stop with exit code 4 if a call is denied.")]
Sandbox = Annotated[
    bool | None, Option("--sandbox/--no-sandbox", help="Confine commands to this folder, and ask less.")
]
Network = Annotated[
    bool | None, Option("--network/--no-network", help="Let confined commands use the network.")
]
Scripts = Annotated[
    bool | None, Option("--scripts/--no-scripts", help="Let the model write a script that makes the calls.")
]
Continue = Annotated[bool, Option("--continue", "-c", help="Go on with this folder's latest chat.")]
Resume = Annotated[
    str | None, Option("--resume", metavar="ID", help="Go on with one that `chats list` shows.")
]
Verbose = Annotated[bool, Option("--verbose", "-v", help="Show reasoning, and calls and results in full.")]
Name = Annotated[str, Argument(metavar="NAME", hidden=True)]


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("midstream", version("midstream"))
        raise Exit


@app.callback()
def root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Streaming LLM agents whose gadgets start while the model is still talking."""


@app.command(cls=HintedCommand)
def agent(
    context: Context,
    words: Words = None,
    model: Model = None,
    system: System = None,
    reasoning: Reasoning = None,
    images: Images = None,
    schema: Schema = None,
    gadgets: Sources = None,
    servers: Servers = None,
    yes: Yes = False,
    allow: Allow = None,
    deny: Deny = None,
    fail_on_deny: FailOnDeny = False,
    pass_env: PassEnv = None,
    plan: Plan = False,
    sandbox: Sandbox = None,
    network: Network = None,
    scripts: Scripts = None,
    latest: Continue = False,
    chat: Resume = None,
    max_steps: MaxSteps = None,
    max_cost: MaxCost = None,
    protocol: Protocol = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> Work:
    """Work in this folder, with its files and commands.

    With a prompt, one run. With none, on a terminal, a chat. Piped input joins the prompt.
    """
    from midstream._cli.launch import launch

    return launch(context.params, with_gadgets=True)


@app.command(cls=HintedCommand)
def complete(
    context: Context,
    words: Words = None,
    model: Model = None,
    system: System = None,
    reasoning: Reasoning = None,
    images: Images = None,
    schema: Schema = None,
    latest: Continue = False,
    chat: Resume = None,
    as_json: Json = False,
    verbose: Verbose = False,
) -> Work:
    """Stream one reply, with no gadgets.

    Piped input joins the prompt.
    """
    from midstream._cli.launch import launch

    return launch(context.params, with_gadgets=False)


@app.command()
def undo(chat: ChatId = None, force: Force = False) -> Work:
    """Take back the last turn's changes to this folder.

    It is a turn of the latest chat, or of the one with this ID.
    """
    from midstream._cli.chat.undo import from_the_shell

    return from_the_shell("undo", chat, force=force)


@app.command()
def redo(chat: ChatId = None, force: Force = False) -> Work:
    """Put back what undo took."""
    from midstream._cli.chat.undo import from_the_shell

    return from_the_shell("redo", chat, force=force)


@app.command(cls=HintedCommand)
def web(
    context: Context,
    source: Annotated[str | None, Argument(metavar="FILE:AGENT", hidden=True)] = None,
    port: Annotated[
        int | None, Option("--port", metavar="N", min=0, max=65_535, help="Listen on this port of loopback.")
    ] = None,
    model: Model = None,
    system: System = None,
    reasoning: Reasoning = None,
    schema: Schema = None,
    gadgets: Sources = None,
    servers: Servers = None,
    yes: Yes = False,
    allow: Allow = None,
    deny: Deny = None,
    pass_env: PassEnv = None,
    plan: Plan = False,
    sandbox: Sandbox = None,
    network: Network = None,
    scripts: Scripts = None,
    max_steps: MaxSteps = None,
    max_cost: MaxCost = None,
    protocol: Protocol = None,
    verbose: Annotated[
        bool, Option("--verbose", "-v", help="Print the traceback of a gadget that fails.")
    ] = False,
) -> Work:
    """Chat in the browser, with this folder's coding agent or with your own.

    FILE:AGENT is a Python file and the Agent in it, as in app.py:agent.
    """
    from midstream._cli.web import web

    sources = {flag: context.get_parameter_source(flag.name or "") for flag in context.command.params}
    typed = [flag for flag, origin in sources.items() if origin and origin.name == "COMMANDLINE"]
    return web(context.params, {str(flag.name): flag.opts[0] for flag in typed})


@app.command()
def models() -> Work:
    """List the aliases, the default, and who has a key."""
    from midstream._cli.listings import list_models

    return list_models(os.environ.get("MIDSTREAM_MODEL") or None)


@app.command()
def check(
    context: Context,
    model: Model = None,
    protocol: Protocol = None,
    as_json: Annotated[bool, Option("--json", help="Write the findings as one JSON object.")] = False,
) -> Work:
    """Try a model with a few small requests, and say what works."""
    from midstream._cli.check.report import check

    return check(context.params)


@gadget_app.command("list")
def gadget_list(context: Context, gadgets: Sources = None, servers: Servers = None) -> Work:
    """List the gadgets that an agent would have."""
    from midstream._cli.listings import list_gadgets

    return list_gadgets(context.params)


@gadget_app.command("info")
def gadget_info(context: Context, name: Name, gadgets: Sources = None, servers: Servers = None) -> Work:
    """Show a gadget's description, parameters and options."""
    from midstream._cli.listings import describe_gadget

    return describe_gadget(name, context.params)


@gadget_app.command("run")
def gadget_run(
    context: Context,
    name: Name,
    parameters: Annotated[list[str] | None, Argument(metavar="KEY=VALUE", hidden=True)] = None,
    gadgets: Sources = None,
    servers: Servers = None,
) -> Work:
    """Call a gadget at once, with no model and no approval.

    Give each parameter as KEY=VALUE, or all of them as one JSON object.
    """
    from midstream._cli.listings import run_gadget

    return run_gadget(name, parameters or [], context.params)


@chats_app.command("list")
def chats_list(
    as_json: Annotated[bool, Option("--json", help="Write each chat as a line of JSON.")] = False,
) -> Work:
    """List them, the latest first."""
    from midstream._cli.chat.catalog import list_chats

    return list_chats(as_json=as_json)


@chats_app.command("export")
def chats_export(chat: ChatId = None) -> Work:
    """Write the latest, or the one with this ID, as a history in JSON."""
    from midstream._cli.chat.catalog import export_chat

    return export_chat(chat)


@chats_app.command("delete")
def chats_delete(chat: Annotated[str, Argument(metavar="ID", hidden=True)]) -> Work:
    """Delete the one with this ID."""
    from midstream._cli.chat.catalog import delete_chat

    return delete_chat(chat)


@mcp_app.command("serve")
def mcp_serve(
    context: Context,
    allow_commands: Annotated[
        bool, Option("--allow-commands", help="Offer RunCommand too. A command can reach outside the folder.")
    ] = False,
    allow: Annotated[
        list[str] | None,
        Option("--allow", metavar="PATH", help="Let this file of secrets be read. Repeatable."),
    ] = None,
    deny: Annotated[
        list[str] | None, Option("--deny", metavar="PATH", help="Withhold a path or glob. Repeatable.")
    ] = None,
    pass_env: PassEnv = None,
    sandbox: Sandbox = None,
    network: Network = None,
) -> Work:
    """Serve this folder's file gadgets on standard input and output."""
    from midstream._cli.mcp_commands import serve

    return serve(context.params)


@mcp_app.command("login")
def mcp_login(name: Name) -> Work:
    """Log in to an MCP server in the browser. Give its name or its URL."""
    from midstream._cli.mcp_commands import login

    return login(name)


@mcp_app.command("logout")
def mcp_logout(name: Name) -> Work:
    """Delete the tokens of an MCP server."""
    from midstream._cli.mcp_commands import logout

    return logout(name)
