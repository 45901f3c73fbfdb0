"""A coding agent that finds and mends a failing test. You approve each change, as a diff, and each command.

python examples/coding_agent.py path/to/repository

The repository's tests must run with pytest. The exit status is theirs.
"""

import re
import subprocess
import sys

from midstream import Agent, GadgetCall, GadgetError, MidstreamError, Run, RunResult
from midstream.gadgets import Workspace

TESTS = [sys.executable, "-B", "-m", "pytest", "-q", "--tb=short"]
MAX_REVIEWS = 30  # `max_steps` is no bound here: it starts again with each resumed run.
SYSTEM_PROMPT = f"""You mend Python projects. Read the code at fault, make the smallest edit, and run the
tests again, with the argv {TESTS}. Never weaken a test."""


def show(text: str, end: str = "\n") -> None:
    """Control characters are spelled out, because they could hide a line of a diff."""
    print(re.sub(r"[^\n\t -~]", lambda c: c[0] if c[0].isprintable() else ascii(c[0])[1:-1], text), end=end)
    sys.stdout.flush()


def watch(run: Run[None]) -> RunResult[None]:
    for event in run:
        if event.type == "text":
            show(event.content, end="")
        elif event.type == "gadget_result":
            show(f"\n[{event.result.gadget_name}: {event.result.status}]")
        elif event.type == "retry" and event.discarded:
            show("\n[That text is withdrawn.]")
    return run.result


def review(call: GadgetCall, workspace: Workspace) -> bool | str:
    try:
        diff = workspace.preview(call)
    except GadgetError as error:
        return str(error)
    show("\n" + (diff or f"{call.gadget_name} {call.parameters}"))
    if caution := workspace.caution(call):
        show(str(caution))
    answer = input("Allow? [y, n, or what to do instead] ").strip()
    return {"y": True, "n": False, "": False}.get(answer.lower(), answer)


def mend(repository: str) -> int:
    workspace = Workspace(repository)
    before = subprocess.run(TESTS, cwd=repository, capture_output=True, text=True, errors="replace")
    if before.returncode == 0:
        print("The tests already pass.")
        return 0

    # The exclusive built-ins are those that change things: writes, edits and commands.
    gadgets = [each.with_options(needs_approval=True) if each.exclusive else each for each in workspace]
    agent = Agent(gadgets=gadgets, system_prompt=SYSTEM_PROMPT)

    result = watch(agent.run(f"Mend this failure:\n\n{before.stdout}{before.stderr}"))
    # One answer at a time, so that each diff is made after the changes before it.
    for _ in range(MAX_REVIEWS):
        if not result.pending:
            break
        call = result.pending[0].call
        verdict = review(call, workspace)
        if isinstance(verdict, str):  # A new prompt denies all that is waiting.
            result = watch(agent.run(verdict, history=result.history))
        else:
            result = watch(agent.run(history=result.history, answers={call.invocation_id: verdict}))

    print(f"\n[The agent stopped: {result.stop_reason}]", flush=True)
    return subprocess.run(TESTS, cwd=repository).returncode


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        sys.exit(mend(sys.argv[1]))
    except MidstreamError as error:
        sys.exit(f"Error: {error}")
    except (EOFError, KeyboardInterrupt):
        sys.exit("\nStopped.")
