"""`DurableAgent`: an agent, and the task queue on which its runs meet its workers."""

from __future__ import annotations

import json
from datetime import timedelta
from typing import Any, Generic
from uuid import uuid4

from temporalio import activity
from temporalio.client import Client
from temporalio.common import WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.worker import Worker
from typing_extensions import TypeForm

from midstream import Agent
from midstream._core.errors import UsageError
from midstream._core.history import History
from midstream._core.messages import Prompt
from midstream._engine.context.conversation import with_results_joined
from midstream._engine.output.types import output_type
from midstream._engine.state.entries import Loaded, Opened
from midstream._store.batches import Batch
from midstream.integrations.temporal._records import (
    MOST_PAYLOAD_BYTES,
    Record,
    Snapshot,
    check_payload,
    fit_long_results,
)
from midstream.integrations.temporal._run import DurableRun, Output
from midstream.integrations.temporal._turn import HEARTBEAT_SECONDS, take_turn
from midstream.integrations.temporal._workflow import TURN, RunWorkflow

_LONG_RESULT_BYTES = 1_000_000  # of the first record, if there is room


class DurableAgent(Generic[Output]):
    """Define it once, in a module that workers and clients import. Only workers need the model's key.

    Args:
        agent: Any agent. It stays in the process: nothing of its client or settings is sent to Temporal.
        task_queue: A name that no other agent has.
        output: The output type of its runs, as for `Agent.run`.
        takeover_after: Seconds without a sign of life from a worker, after which another continues its runs.
    """

    def __init__(
        self,
        agent: Agent,
        *,
        task_queue: str,
        output: TypeForm[Output] | dict[str, Any] | None = None,
        takeover_after: float = 30,
    ) -> None:
        if not isinstance(agent, Agent):
            raise UsageError(f"agent must be an Agent; got {type(agent).__name__}.")
        if not (isinstance(task_queue, str) and task_queue):
            raise UsageError(f"task_queue must be a name; got {task_queue!r}.")
        if not (isinstance(takeover_after, int | float) and 2 <= takeover_after <= 86_400):
            raise UsageError(f"takeover_after must be from 2 to 86,400 seconds; got {takeover_after!r}.")
        self._agent = agent
        self._task_queue = task_queue
        self._output = output
        self._takeover_after = float(takeover_after)

    def worker(self, client: Client, **options: Any) -> Worker:
        """A Temporal worker for this agent's runs. `options` are those of `temporalio.worker.Worker`."""

        @activity.defn(name=TURN)
        async def turn() -> str:
            return await take_turn(self._agent, self._output)

        defaults: dict[str, Any] = {
            "graceful_shutdown_timeout": timedelta(seconds=30),
            # A worker learns of a cancellation in the answer to a heartbeat.
            "max_heartbeat_throttle_interval": timedelta(seconds=2 * HEARTBEAT_SECONDS),
        }
        options["workflows"] = [RunWorkflow, *options.get("workflows", ())]
        options["activities"] = [turn, *options.get("activities", ())]
        return Worker(client, task_queue=self._task_queue, **defaults | options)

    async def start(
        self,
        client: Client,
        prompt: Prompt | None = None,
        *,
        id: str | None = None,
        history: History | None = None,
        deps: Any = None,
    ) -> DurableRun[Output]:
        """Queue a run. `id` is its workflow id, and starts one run only. `deps` is JSON data."""
        try:
            json.dumps(deps, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise UsageError(
                f"deps travels through Temporal, so it must be JSON data ({error}). "
                "Give gadgets their connections and keys on the worker, as methods or closures."
            ) from None
        record = self._first_record(prompt, history, deps)
        run = self.attach(client, f"{self._task_queue}-{uuid4()}" if id is None else id)
        try:
            await client.start_workflow(
                RunWorkflow.run,
                args=[record, self._takeover_after],
                id=run.id,
                task_queue=self._task_queue,
                id_reuse_policy=WorkflowIDReusePolicy.REJECT_DUPLICATE,
            )
        except WorkflowAlreadyStartedError:
            raise UsageError(f"There is already a run {run.id!r}. Use attach, or another id.") from None
        return run

    def attach(self, client: Client, id: str) -> DurableRun[Output]:
        """The run with this id, which may have been started anywhere, and may have ended."""
        if not (isinstance(id, str) and id):
            raise UsageError(f"A run's id is a string that is not empty; got {id!r}.")
        return DurableRun(client, id, self._output)

    def _first_record(self, prompt: Prompt | None, history: History | None, deps: Any) -> bytes:
        start = self._agent._start(prompt, history, None, None)
        output = None if self._output is None else output_type(self._output)
        state = self._agent._run(
            start, output, deps
        )._driver.log.state  # it refuses bad input, and never runs
        history = history or History()
        earlier = len(with_results_joined(history.messages)) - len(
            state.step.messages() if state.step else ()
        )
        snapshot, batch = Snapshot(deps, earlier, began_in_step=state.step is not None), Batch(0)
        batch.add_entry(state, Loaded(history))
        batch.add_entry(state, Opened("", start.prompt))
        for room in _LONG_RESULT_BYTES, 0:
            fit_long_results(batch, room)
            if len(record := Record(batch.encoded(), snapshot).packed()) <= MOST_PAYLOAD_BYTES:
                break
        check_payload("The prompt, history and deps, compressed,", len(record))
        return record
