"""`Agent`: a model, its gadgets and its settings, and the ways to run them."""

from __future__ import annotations

import copy
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Self, Unpack, overload

from typing_extensions import TypeForm, TypeVar

from midstream._agent.client import default_client
from midstream._agent.delegation import handoff_gadget, sub_agent_gadget
from midstream._agent.handlers import EventHandlers, collect_text, run_with_handlers
from midstream._agent.object_stream import ObjectStream, SyncObjectStream
from midstream._agent.options import (
    AgentOptions,
    Answers,
    ObjectOptions,
    RunOptions,
    Schema,
    StreamOptions,
    check_options,
    check_settings,
    refusing_unknown_options,
)
from midstream._agent.run import Run
from midstream._agent.settings import (
    GadgetLike,
    GadgetList,
    PriceList,
    prices_by_model,
)
from midstream._core.checks import check_function, check_kind, check_names
from midstream._core.errors import UsageError
from midstream._core.history import History, check_history
from midstream._core.messages import Message, Prompt, prompt_message
from midstream._core.model import Model
from midstream._core.results import RunResult, require_done
from midstream._engine.background import run_sync
from midstream._engine.calls.host import CallHost
from midstream._engine.configure import require_gadgets
from midstream._engine.driver import Driver, Start
from midstream._engine.hooks import Hook, check_hook
from midstream._engine.output.types import OutputType, output_type
from midstream._engine.plan import DefaultSteps, Plan, Profile, Settings, SystemPrompt, model_override
from midstream._engine.toolbox import Toolbox
from midstream._gadget import Gadget
from midstream._gadget.gadget import GadgetOptions
from midstream._gadget.sets import GadgetSet

if TYPE_CHECKING:
    from midstream._agent.midstream import Midstream
    from midstream._scripts.gadget import RunScript
    from midstream._store.conversation import Conversation

T = TypeVar("T", default=Any)

_OBJECT_STEPS = 5


@dataclass(frozen=True, eq=False)
class Agent(Settings):
    """Immutable, so it can serve many runs at once. Each `with_*` gives a changed copy.

    Args:
        model: "provider:model", an alias, or a `Model`. Unless given, the environment's default.
        gadgets: Gadgets, typed functions and bound methods, or collections of them.
        system_prompt: Goes before every conversation, and is not kept in the history. A function of the
            run's `deps` is asked before each step.
        client: Credentials, retries and pace. Unless given, the default client.
        max_steps: How many replies of a run may make calls.
        protocol: How calls are written: as "native" tool calls, or as "blocks" of text.
        markers: The markers of the block format.
        eager: False holds every call until its reply has ended cleanly.
        max_concurrency: How many calls of a run may be running at once.
        temperature: Sent only if given, like the next three.
        max_tokens: The longest reply.
        reasoning: An effort such as "low" or "high", or a budget of tokens.
        provider_options: Merged into the body of each request.
        hooks: Applied in order.
        approve: Gets a call. Returns True, or else False or the reason for denying it.
        ask_human: Gets a question, and returns the answer.
        max_cost: US dollars, or a `Budget` that runs share. A run stops between steps once they are spent.
        prices: For a model that the price library lacks. For several, a dict by their names.
        context_window: Tokens, for a model that the price library lacks.
        fallbacks: Models that take over in order, once one's retries are spent or its key is refused.
        check: Gets the answer and `deps`. Raising `InvalidOutput` sends the answer back for repair.
        max_repairs: How often an answer may be sent back.
        summarize: Compaction leaves a summary of what it removes, by this agent's model or the one named.
        scripts: Also offers `RunScript`, for Python that calls the gadgets while it is being written.
    """

    model: str | Model | None = None
    _: KW_ONLY
    gadgets: GadgetList = GadgetList()  # noqa: RUF009
    client: Midstream | None = None
    provider_options: Mapping[str, Any] | None = field(default=None, repr=False)
    prices: PriceList | None = None
    fallbacks: Sequence[str | Model] = ()
    scripts: bool = False

    _prompt: Prompt | None = field(default=None, init=False, repr=False)
    _sources: Sequence[Gadget | GadgetSet] = field(init=False, repr=False)  # `gadgets`, with sets whole
    _profile: Profile = field(init=False, repr=False)

    def __post_init__(self) -> None:
        check_settings(self)
        hooks, fallbacks, options = (
            tuple(self.hooks),
            tuple(self.fallbacks),
            dict(self.provider_options or {}),
        )
        for hook in hooks:
            check_hook(hook)
        client = self.client or default_client()
        client._expect(self.model, *fallbacks, self.summarize)
        profile = Profile(
            settings=self,
            models=(self.model, *fallbacks),
            find_model=client._access.model,
            new_retries=client._retries,
            toolbox=Toolbox(self._sources, _run_script if self.scripts else None),
            provider_options=options,
            prices=prices_by_model(self.prices),
        )
        vars(self).update(
            hooks=hooks,
            fallbacks=fallbacks,
            provider_options=self.provider_options and options,
            _profile=profile,
        )

    def with_options(self, **options: Unpack[AgentOptions]) -> Self:
        """A copy with any of the constructor's keywords replaced."""
        check_options(options)
        changed = copy.copy(self)
        for name, value in options.items():
            object.__setattr__(changed, name, value)
        changed.__post_init__()
        return changed

    def with_model(self, model: str | Model) -> Self:
        return self.with_options(model=model)

    def with_system_prompt(self, system_prompt: SystemPrompt) -> Self:
        return self.with_options(system_prompt=system_prompt)

    def with_gadgets(self, *gadgets: GadgetLike | Iterable[GadgetLike]) -> Self:
        """A copy that also has these gadgets."""
        return self.with_options(gadgets=(*self._sources, *gadgets))

    def ask(self, prompt: Prompt) -> Self:
        """A copy that holds the prompt, for a run that is given none."""
        prompt_message(prompt)
        changed = copy.copy(self)
        vars(changed)["_prompt"] = prompt if isinstance(prompt, str) else copy.copy(prompt)
        return changed

    @overload
    def run(
        self, prompt: Prompt | None = None, *, output: TypeForm[T], **options: Unpack[RunOptions]
    ) -> Run[T]: ...
    @overload
    def run(
        self, prompt: Prompt | None = None, *, output: Schema | None = None, **options: Unpack[RunOptions]
    ) -> Run[Any]: ...
    def run(
        self,
        prompt: Prompt | None = None,
        *,
        history: History | None = None,
        conversation: Conversation | None = None,
        output: Any = None,
        deps: Any = None,
        answers: Answers | None = None,
    ) -> Run[Any]:
        """A run, which starts when it is consumed.

        It goes on from a `history`, or on a stored `conversation`. `answers` settle the requests of a pause.
        """
        start = self._start(prompt, history, conversation, answers)
        return self._run(start, None if output is None else output_type(output), deps)

    async def compact(
        self, history: History | None = None, *, conversation: Conversation | None = None, deps: Any = None
    ) -> History:
        """A shorter history, as if it had filled the window. One that is paused comes back as it is."""
        start = self._start(None, history, conversation, None)._replace(prompt=None, only_compact=True)
        return (await self._run(start, None, deps)).history

    async def ask_and_collect(self, prompt: Prompt | None = None, **options: Unpack[RunOptions]) -> str:
        """All the text of a run. Raises `IncompleteRun` unless it ends `done`."""
        return await collect_text(self.run(prompt, **options))

    async def ask_with(
        self,
        prompt: Prompt | None = None,
        handlers: EventHandlers | None = None,
        *,
        history: History | None = None,
        conversation: Conversation | None = None,
        deps: Any = None,
        answers: Answers | None = None,
        **more: Unpack[EventHandlers],
    ) -> RunResult[None]:
        """Run, and call a handler for each event."""
        return await run_with_handlers(
            self.run(prompt, history=history, conversation=conversation, deps=deps, answers=answers),
            handlers,
            **more,
        )

    @overload
    async def stream_object(
        self,
        messages: Prompt | None = None,
        *,
        structured_output: TypeForm[T],
        **options: Unpack[StreamOptions],
    ) -> ObjectStream[T]: ...
    @overload
    async def stream_object(
        self, messages: Prompt | None = None, *, structured_output: Schema, **options: Unpack[StreamOptions]
    ) -> ObjectStream[Any]: ...
    async def stream_object(
        self, messages: Prompt | None = None, *, structured_output: Any, **options: Unpack[StreamOptions]
    ) -> ObjectStream[Any]:
        """Start a run whose answer is an object. `max_steps` is 5 unless it is given here or to the agent.

        With `keep_elements=False`, each item of a list is forgotten once `element_stream` has given it.
        """
        check_names(options, StreamOptions.__annotations__, "option")
        output = output_type(structured_output)
        keep_elements, on_step_finish = options.get("keep_elements", True), options.get("on_step_finish")
        check_kind("keep_elements", keep_elements, bool, "True or False")
        check_function("on_step_finish", on_step_finish)
        if not keep_elements:
            output.require_forgettable(has_check=self.check is not None)
        steps = _OBJECT_STEPS if isinstance(self.max_steps, DefaultSteps) else self.max_steps
        agent = self.with_options(max_steps=options.get("max_steps", steps))
        start = self._start(
            messages, options.get("history"), options.get("conversation"), options.get("answers")
        )
        return ObjectStream(
            agent._run(start, output, options.get("deps"), keep_elements=keep_elements), on_step_finish
        )

    @overload
    async def text_object(
        self,
        messages: Prompt | None = None,
        *,
        structured_output: TypeForm[T],
        **options: Unpack[ObjectOptions],
    ) -> RunResult[T]: ...
    @overload
    async def text_object(
        self, messages: Prompt | None = None, *, structured_output: Schema, **options: Unpack[ObjectOptions]
    ) -> RunResult[Any]: ...
    async def text_object(
        self, messages: Prompt | None = None, *, structured_output: Any, **options: Unpack[ObjectOptions]
    ) -> RunResult[Any]:
        """`stream_object`, awaited to its end. Raises `IncompleteRun` unless there is an object."""
        check_names(options, ObjectOptions.__annotations__, "option")
        stream = await self.stream_object(messages, structured_output=structured_output, **options)
        return require_done(await stream.result)

    @overload
    def stream_object_sync(
        self,
        messages: Prompt | None = None,
        *,
        structured_output: TypeForm[T],
        **options: Unpack[StreamOptions],
    ) -> SyncObjectStream[T]: ...
    @overload
    def stream_object_sync(
        self, messages: Prompt | None = None, *, structured_output: Schema, **options: Unpack[StreamOptions]
    ) -> SyncObjectStream[Any]: ...
    def stream_object_sync(
        self, messages: Prompt | None = None, *, structured_output: Any, **options: Unpack[StreamOptions]
    ) -> SyncObjectStream[Any]:
        output: Any = output_type(structured_output)  # in this thread, where its local names are
        return SyncObjectStream(
            run_sync(lambda: self.stream_object(messages, structured_output=output, **options))
        )

    @overload
    def text_object_sync(
        self,
        messages: Prompt | None = None,
        *,
        structured_output: TypeForm[T],
        **options: Unpack[ObjectOptions],
    ) -> RunResult[T]: ...
    @overload
    def text_object_sync(
        self, messages: Prompt | None = None, *, structured_output: Schema, **options: Unpack[ObjectOptions]
    ) -> RunResult[Any]: ...
    def text_object_sync(
        self, messages: Prompt | None = None, *, structured_output: Any, **options: Unpack[ObjectOptions]
    ) -> RunResult[Any]:
        output: Any = output_type(structured_output)
        return run_sync(lambda: self.text_object(messages, structured_output=output, **options))

    def as_gadget(self, *, output: Any = None, **options: Unpack[GadgetOptions]) -> Gadget:
        """This agent as a gadget that takes a `task`. Give it a `name` and a `description`.

        With an `output` type, its result is the validated object.
        """
        return sub_agent_gadget(self._run, None if output is None else output_type(output), options)

    def as_handoff(
        self: Agent | Callable[[], Agent | Awaitable[Agent]], **options: Unpack[GadgetOptions]
    ) -> Gadget:
        """A gadget that passes the conversation to this agent. Give it a `name` and a `description`.

        For an agent that is defined later, write `Agent.as_handoff(lambda: agent, name=...)`.
        """
        return handoff_gadget(self, options)

    def _start(
        self,
        prompt: Prompt | None,
        history: History | None,
        conversation: Conversation | None,
        answers: Answers | None,
    ) -> Start:
        check_kind("answers", answers, Mapping | None, "a dict from invocation ids to answers")
        if conversation is not None:
            from midstream._store.conversation import Conversation

            check_kind("conversation", conversation, Conversation, "what store.conversation(id) gives")
        if history is not None:
            if not (isinstance(history, History) and all(isinstance(m, Message) for m in history.messages)):
                raise UsageError(
                    f"history must be a History of Messages; got {type(history).__name__}. "
                    "Use result.history, History.from_json(text) or History.from_messages([...])."
                )
            check_history(history)
        elif answers and conversation is None:
            raise UsageError(
                "answers settle a paused run. Pass its conversation=, or history=result.history."
            )
        prompt = self._prompt if prompt is None and not answers else prompt
        message = None if prompt is None else prompt_message(prompt)
        return Start(message, dict(answers or {}), history, conversation._journal() if conversation else None)

    def _run(
        self,
        start: Start,
        output: OutputType | None,
        deps: Any,
        *,
        outer: CallHost | None = None,
        keep_elements: bool = True,
        hooks: tuple[Hook, ...] = (),
    ) -> Run[Any]:
        if deps is None and not start.only_compact:
            self._profile.warn_of_missing_deps()
        override = model_override.get()
        plan = Plan(
            profile=self._profile,
            max_cost=None if override and not self.prices else self.max_cost,  # a stand-in has no price
            output=output,
            keep_elements=keep_elements,
            deps=deps,
            outer=outer,
            override=override,
            hooks=hooks,
        )
        driver = Driver(plan, start)
        state, toolbox = driver.log.state, self._profile.toolbox
        if state.step and not (state.handoffs or start.only_compact or toolbox.can_grow):
            require_gadgets(state.step, toolbox.gadgets)
        return Run(self, driver)


def _run_script(gadgets: Sequence[Gadget]) -> RunScript:
    try:
        from midstream._scripts.gadget import RunScript
    except ImportError as error:
        raise UsageError(
            f"scripts=True needs midstream's 'scripts' extra ({error}). "
            'In a checkout of midstream, run: pip install ".[scripts]"'
        ) from error
    return RunScript(gadgets)


Agent.__init__ = refusing_unknown_options(Agent.__init__)  # type: ignore[method-assign]
