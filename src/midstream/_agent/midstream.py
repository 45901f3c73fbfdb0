"""`Midstream`: the client as users hold it, with its models, agents and plain streams of text."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from functools import cache
from types import MethodType
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from midstream._agent.agent import Agent
from midstream._agent.client import Client, default_client
from midstream._agent.run import Run
from midstream._core.errors import StreamInterrupted
from midstream._core.history import History
from midstream._core.messages import Prompt
from midstream._core.model import Model
from midstream._core.results import require_done
from midstream._engine.background import Stream

P = ParamSpec("P")
R = TypeVar("R")


class _ClientMethod(Generic[P, R]):
    """A method that uses the default client when it is called on the class."""

    def __init__(self, method: Callable[Concatenate[Any, P], R]) -> None:
        self._method = method

    def __get__(self, instance: Midstream | None, owner: type) -> Callable[P, R]:
        return MethodType(self._method, instance or _default())


class Midstream(Client):
    """How models are reached. A client serves any number of agents and threads, and needs no closing.

    Args:
        base_url: Where requests go. Unless given, each provider's variable or its own host.
        api_key: Unless given, each provider's usual variable. A function is asked at each attempt.
        max_retries: How often in a row a failed request is tried again.
        idle_timeout: Seconds of silence after which a stream counts as broken. None waits for ever.
        rate_limit: Requests a minute, spaced evenly over all the runs of this client.
        headers: Sent wherever the key is, and as secret as a key. A function is asked at each attempt.
        request_timeout: Seconds that one whole attempt may take, however much arrives in them.
        provider: Whose `base_url`, `api_key` and `headers` are, such as "openai". Other providers' models
            then use their own variables. It is needed where a key could otherwise reach the wrong host.
    """

    @_ClientMethod
    def model(self, /, name: str | None = None, *, like: str | None = None) -> Model:
        """The model that `name` means to this client. `like` is the model that a private name stands for."""
        return self._access.described_model(name, like)

    @_ClientMethod
    def create_agent(self, /) -> Agent:
        """An empty agent that uses this client."""
        return Agent(client=self)

    @_ClientMethod
    def stream_text(
        self,
        /,
        prompt: Prompt,
        *,
        model: str | Model | None = None,
        history: History | None = None,
        **options: Any,
    ) -> Stream[str]:
        """A reply's text as it comes, for `async for` or `for`. `options` are those of `Agent`."""
        run = self.create_agent().with_options(model=model, **options).run(prompt, history=history)
        return Stream(lambda: _text_of(run))

    stream = stream_text


@cache
def _default() -> Midstream:
    client = Midstream()
    vars(client).update(vars(default_client()))  # one pace for these and for agents that name no client
    return client


async def _text_of(run: Run[Any]) -> AsyncGenerator[Sequence[str], None]:
    run._claim(None)
    broken, given = None, False
    async with aclosing(run._batches()) as batches:
        async for events in batches:
            chunks = []
            for event in events:
                if event.type == "text" and not given:
                    chunks.append(event.content)
                elif event.type == "retry" and not event.attempt:
                    given = True  # the same text follows, less what proved to be reasoning
                elif event.type == "retry" and event.discarded:
                    broken = event.error
                    run.cancel()
            yield chunks
    if broken:
        error = StreamInterrupted(
            f"The reply broke off, and its text cannot be taken back: {broken} "
            "Use agent.run() or ask_and_collect, which recover from this."
        )
        error.result = run.result
        raise error from broken
    require_done(run.result)
