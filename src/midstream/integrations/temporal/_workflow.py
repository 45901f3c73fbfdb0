"""The workflow of a run. It gives workers their turns, and its event history is the run's journal.

Open runs replay this code, so a change to the commands that it issues needs `workflow.patched`.
"""

import asyncio
from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, TimeoutError

TURN = "midstream.turn"
ENTRY = "entry"
ANSWER = "answer"
MESSAGE = "message"
HANDED_OVER = "handed_over"

_LONGEST_TURN = timedelta(days=365)
# A fault that lasts costs a request to the model each time, so the waits grow.
_SECONDS_AFTER_A_FAULT = (1, 5, 15, 60, 300, 900, 3_600)


# The sandbox would import midstream and pydantic afresh for each run, and this code uses neither.
@workflow.defn(name="midstream.run", sandboxed=False)
class RunWorkflow:
    def __init__(self) -> None:
        self._answered = self._sent = False
        self._faults = 0

    @workflow.signal(name=ENTRY)
    def entry(self, turn: str, is_last: bool, chunk: bytes) -> None:
        """Being in the event history is all that an entry is for."""

    @workflow.signal(name=ANSWER)
    def answer(self, key: str, answer: Any) -> None:
        self._answered = True

    @workflow.signal(name=MESSAGE)
    def message(self, key: str, message: Any) -> None:
        self._sent = True

    @workflow.run
    async def run(self, first_entry: bytes, takeover_after: float) -> str:
        while True:
            self._answered = self._sent = False
            outcome = await self._turn(takeover_after)
            # Temporal closes no workflow with a signal unseen, so a message is seen here or is refused.
            if outcome == "done" and self._sent and workflow.patched("messages"):
                outcome = HANDED_OVER
            if outcome == "paused":
                await workflow.wait_condition(lambda: self._answered)
            elif outcome != HANDED_OVER:
                return outcome
            if workflow.info().is_continue_as_new_suggested():
                workflow.continue_as_new(args=[b"", takeover_after])

    async def _turn(self, takeover_after: float) -> str:
        # Temporal's own retries leave no mark in the event history, which could then still lack entries
        # that the server has accepted. A newly scheduled activity comes after all of them.
        turn = workflow.start_activity(
            TURN,
            start_to_close_timeout=_LONGEST_TURN,
            heartbeat_timeout=timedelta(seconds=takeover_after),
            retry_policy=RetryPolicy(maximum_attempts=1),
            cancellation_type=workflow.ActivityCancellationType.WAIT_CANCELLATION_COMPLETED,
        )
        try:
            await workflow.wait_condition(turn.done)
            outcome: str = turn.result()
        except asyncio.CancelledError:
            turn.cancel()
            await asyncio.gather(turn, return_exceptions=True)
            raise
        except ActivityError as error:
            cause = error.cause
            if isinstance(cause, ApplicationError) and cause.non_retryable:
                raise cause from None
            if not isinstance(cause, TimeoutError):
                await workflow.sleep(_SECONDS_AFTER_A_FAULT[self._faults])
                self._faults = min(self._faults + 1, len(_SECONDS_AFTER_A_FAULT) - 1)
            return HANDED_OVER
        self._faults = 0
        return outcome
