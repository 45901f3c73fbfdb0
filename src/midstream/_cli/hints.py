"""What to type instead, for someone who has the habits of another program."""

from typing import Any

from typer import Context
from typer.core import TyperCommand, TyperGroup

_CHAT = "For a chat, run `midstream agent` with no prompt."
_ONE_RUN = 'For one run, give the prompt as an argument: midstream agent "PROMPT".'
_COMMANDS = {
    **dict.fromkeys(("chat", "code", "repl", "start", "tui"), _CHAT),
    **dict.fromkeys(("run", "exec", "ask", "prompt"), _ONE_RUN),
    **dict.fromkeys(("continue", "resume"), "Run `midstream agent --continue`, or `--resume ID`."),
    **dict.fromkeys(("sessions", "history", "list"), "`midstream chats list` lists this folder's chats."),
    **dict.fromkeys(
        ("login", "auth"),
        "Keys come from variables: see `midstream models`. For a server: `midstream mcp login`.",
    ),
    **dict.fromkeys(("config", "init"), "`midstream models` shows where the config file goes."),
    **dict.fromkeys(("tool", "tools"), "Tools are called gadgets: `midstream gadget list`."),
    "doctor": "`midstream check` tries a model.",
    "help": "Run `midstream --help`.",
    "version": "Run `midstream --version`.",
}
_FLAGS = {
    **dict.fromkeys(("-p", "--print", "--prompt"), _ONE_RUN),
    **dict.fromkeys(("--yolo", "--full-auto", "--dangerously-skip-permissions"), "Use --yes or --sandbox."),
    **dict.fromkeys(("--effort", "--thinking"), "Use --reasoning."),
    **dict.fromkeys(("--read-only", "--permission-mode"), "For a run that changes nothing, use --plan."),
    **dict.fromkeys(("--tool", "--tools"), "Use --gadget."),
    "--allowedTools": "Use --allow.",
    "--disallowedTools": "Use --deny.",
    "--mcp-config": "Use --mcp FILE.json.",
    "--max-turns": "Use --max-steps.",
    "--output-format": "Use --json.",
}


class HintedGroup(TyperGroup):
    def parse_args(self, ctx: Context, args: list[str]) -> list[str]:  # type: ignore[override]
        word = args[0] if args and not ctx.resilient_parsing else ""
        agent_flags = {flag for parameter in self.commands["agent"].params for flag in parameter.opts}
        if word.startswith("-") and word.partition("=")[0] in agent_flags:
            ctx.fail(f"{word.partition('=')[0]} goes after a command, as in `midstream agent`.")
        if word not in self.commands and (hint := _COMMANDS.get(word.lower()) or _FLAGS.get(word)):
            ctx.fail(f"There is no {word!r}. {hint}")
        if " " in word.strip():
            ctx.fail(f"A prompt is no command. {_ONE_RUN}")
        return super().parse_args(ctx, args)


class HintedCommand(TyperCommand):
    def parse_args(self, ctx: Context, args: list[str]) -> list[str]:  # type: ignore[override]
        try:
            return super().parse_args(ctx, args)
        except Exception as error:  # Typer does not export the class of an unknown option's error
            flag: Any = getattr(error, "option_name", None)
            if flag in _FLAGS:
                ctx.fail(f"There is no {flag!r}. {_FLAGS[flag]}")
            raise
