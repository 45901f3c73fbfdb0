"""A process loses its locks on a file when it closes any descriptor of it, so a store's are never opened."""

import subprocess
import sys

from midstream import Agent, Store, gadget
from midstream.testing import ScriptedModel

STATUS = """
import sys
from midstream import Store
store = Store(sys.argv[1])
print(store.conversation("chat").status_sync())
store.close()
"""


async def test_another_process_sees_the_run_after_every_built_in_has_met_the_store(workspace, root):
    @gadget(exclusive=True)
    def status_elsewhere() -> str:
        """What another process makes of this run."""
        return subprocess.check_output([sys.executable, "-c", STATUS, root / "secrets.db"], text=True)

    @gadget(exclusive=True)
    def back_up() -> None:
        """As `cp -l` does."""
        (root / "backup").hardlink_to(root / "secrets.db")

    (root / "notes.txt").write_text("needle\n")
    (root / "link").symlink_to("secrets.db-shm")
    (root / ".env").symlink_to("secrets.db")
    refused = [
        ("ReadFile", {"file_path": "secrets.db"}),
        ("ReadFile", {"file_path": "link"}),
        ("ReadFile", {"file_path": "backup"}),
        ("EditFile", {"file_path": "secrets.db-wal", "search": "a", "replace": "b"}),
        ("WriteFile", {"file_path": "secrets.db-journal", "content": "x"}),
    ]
    calls = [
        ("back_up", {}),
        *refused,
        ("SearchFiles", {"pattern": "needle"}),
        ("RunCommand", {"argv": ["echo", "masked"]}),  # which looks for values in each file of secrets
        ("status_elsewhere", {}),
    ]
    model = ScriptedModel([[ScriptedModel.call(*call) for call in calls], "Done."])
    agent = Agent(model, gadgets=[workspace, back_up, status_elsewhere], approve=lambda call: True)
    store = Store(root / "secrets.db")
    try:
        result = await agent.run("Go.", conversation=store.conversation("chat"))
    finally:
        store.close()
    _, *refusals, found, echoed, status = (each.text for each in result.gadget_results)
    assert status == "running\n"
    assert ["a database that this program has open" in text for text in refusals] == [True] * len(refused)
    assert found.startswith("notes.txt:1:needle")
    assert echoed.endswith("masked\n")
