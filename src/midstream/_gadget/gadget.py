"""`Gadget`, and the decorator that makes one from a typed function."""

from __future__ import annotations

import asyncio
import copy
import functools
import inspect
import re
from collections.abc import Awaitable, Callable, Mapping
from types import MethodType
from typing import Any, Concatenate, Generic, Self, TypeAlias, TypedDict, Unpack, cast, overload

from pydantic_core import to_json
from typing_extensions import ParamSpec, TypeVar

from midstream._core.checks import check_kind, check_names, check_number
from midstream._core.errors import GadgetError, UsageError
from midstream._core.messages import GadgetCall, GadgetResult
from midstream._core.model import GadgetSpec
from midstream._gadget import signature
from midstream._gadget.context import Host, run_elsewhere
from midstream._gadget.invocation import execute
from midstream._gadget.validation import SchemaValidator, TypeValidator, Validator, unblocking
from midstream._parsing.schemas import shown
from midstream._parsing.shapes import Shape, mended

P = ParamSpec("P", default=...)
R = TypeVar("R", default=Any)
Q = ParamSpec("Q", default=...)

ApprovalRule: TypeAlias = bool | Callable[..., bool | Awaitable[bool]]
EnabledRule: TypeAlias = bool | Callable[[Any], object]

# What every provider accepts, and what a block's header can carry.
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


class GadgetOptions(TypedDict, total=False):
    name: str
    description: str
    timeout: float | None
    exclusive: bool
    eager: bool
    needs_approval: ApprovalRule
    idempotent: bool
    read_only: bool
    enabled: EnabledRule
    deferred: bool


class Gadget(Generic[P, R]):
    """A tool that a model can call. Calling it yourself calls its function, with no validation.

    Args:
        name: What the model calls it. The function's name unless given.
        description: What the model is told. The function's docstring unless given.
        schema: A pydantic model or a JSON Schema of the parameters. Unless given, the annotations.
        execute: Takes the parameters as keywords; sync or async. Without it, someone else runs each call.
        timeout: Seconds after which a call fails. Waiting for a person does not count.
        exclusive: Runs alone: after all earlier calls, and before all later ones.
        eager: False waits for the reply to end cleanly.
        needs_approval: A bool, or a predicate that gets the parameters as a dict, and `deps` if it
            has a parameter of that name.
        idempotent: Safe to run again when a crash has left a call's outcome unknown.
        read_only: A call changes nothing, so a script need not wait for it. It implies `idempotent`.
        enabled: A bool, or a predicate of the run's `deps` that is asked before each step.
        deferred: Left out of requests until the model has found it with `FindGadgets`.
    """

    _makes_calls = False  # it has no effects but those of its own calls, which are in the log
    _result_limit: int | None = None  # characters, if a model is shown less of its results than of others'

    def __init__(
        self,
        *,
        execute: Callable[P, R] | None = None,
        name: str | None = None,
        description: str | None = None,
        schema: type[Any] | dict[str, Any] | None = None,
        timeout: float | None = None,
        exclusive: bool = False,
        eager: bool = True,
        needs_approval: ApprovalRule = False,
        idempotent: bool = False,
        read_only: bool = False,
        enabled: EnabledRule = True,
        deferred: bool = False,
    ) -> None:
        if execute is None:
            if name is None:
                raise UsageError("A gadget needs execute=, or else a name=, if someone else is to run it.")
            execute, schema = cast("Callable[P, R]", run_elsewhere), schema or {}
        _check_body(execute)
        functools.update_wrapper(self, execute, updated=())
        documented, notes = signature.describe(execute)
        self.execute: Callable[P, R] = execute
        self.name: str = getattr(signature.underlying(execute), "__name__", "") if name is None else name
        self.description = documented if description is None else description
        self.timeout = timeout
        self.exclusive = exclusive
        self.eager = eager
        self.needs_approval = needs_approval
        self.idempotent = idempotent
        self.read_only = read_only
        self.enabled = enabled
        self.deferred = deferred
        self._instructions = ""  # for the system prompt, where gadgets that share a text give it once
        self._context_parameter, self._wants_deps = signature.context_parameter(execute)
        self._unbound = signature.is_unbound_method(execute)
        self._validator = (
            signature.parameter_validator(execute, self.name, notes)
            if schema is None
            else _given_validator(schema, self.name)
        )
        self._schema = (
            copy.deepcopy({"type": "object", **schema})
            if isinstance(schema, dict)
            else self._validator.schema
        )
        self._shown_schema, self._real_names = shown(self._validator.schema)
        self._settle()

    @property
    def schema(self) -> dict[str, Any]:
        """The JSON Schema of the parameters."""
        return self._schema

    @functools.cached_property
    def _return_schema(self) -> dict[str, Any] | None:
        return signature.return_schema(self.execute)

    def with_options(self, **options: Unpack[GadgetOptions]) -> Self:
        """A copy with some options changed: `RunCommand.with_options(needs_approval=True)`."""
        check_names(options, GadgetOptions.__annotations__, "gadget option")
        changed = copy.copy(self)
        vars(changed).update(options)
        changed._settle()
        return changed

    async def invoke(self, parameters: Mapping[str, Any] | None = None, *, deps: Any = None) -> GadgetResult:
        """Validate and run one call with no model. Nobody is asked for approval."""
        self._require_bound()
        check_kind("parameters", parameters, Mapping | None, "a dict")
        call = GadgetCall(self.name, self._respell(parameters or {}), "call_1")
        try:
            keywords = await self._validated(call.parameters)
        except ValueError as error:
            return call.outcome("error", str(error))
        # In a task of its own, so that the caller's cancellation is told from any inside the gadget.
        running = asyncio.create_task(execute(self, keywords, Host(call, deps)))
        try:
            return await asyncio.shield(running)
        except asyncio.CancelledError:
            running.cancel()
            await asyncio.wait([running])
            raise

    def __call__(self, /, *args: P.args, **keywords: P.kwargs) -> R:
        return self.execute(*args, **keywords)

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self: Gadget[Concatenate[Any, Q], R], instance: object, owner: type) -> Gadget[Q, R]: ...
    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None or not self._unbound:
            return self
        bound = copy.copy(self)
        vars(bound)["execute"] = vars(bound)["__wrapped__"] = MethodType(self.execute, instance)
        bound._unbound = False
        return bound

    def __repr__(self) -> str:
        return f"<Gadget {self.name}>"

    def _settle(self) -> None:
        if not isinstance(self.name, str) or not _NAME.fullmatch(self.name):
            raise UsageError(
                f"{self.name!r} cannot name a gadget. Give name= up to 64 letters, digits, '_' or '-', "
                "starting with a letter."
            )
        of = f"of {self.name!r}"
        check_kind(f"The description {of}", self.description, str, "a string")
        check_number(f"The timeout {of}, in seconds,", self.timeout)
        for option in ("exclusive", "eager", "idempotent", "read_only", "deferred"):
            check_kind(f"{option} {of}", getattr(self, option), bool, "True or False")
        for option in ("needs_approval", "enabled"):
            if not callable(rule := getattr(self, option)):
                check_kind(f"{option} {of}", rule, bool, "True, False or a predicate")
        self.idempotent |= self.read_only
        self._spec = GadgetSpec(self.name, self.description, self._shown_schema)

    def _require_bound(self) -> None:
        if self._unbound:
            raise UsageError(f"The gadget {self.name!r} is a method. Take it from an instance of its class.")

    def _spelling(self, name: str) -> str:
        """Models write `filePath` for `file_path` often enough that both are accepted."""
        known = self._shown_schema["properties"]
        if name in known:
            return name
        snake_case = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower()
        return snake_case if snake_case in known else name

    def _respell(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """What the model wrote, under the parameters' own names."""
        if not self._real_names and parameters.keys() <= self._shown_schema["properties"].keys():
            return dict(parameters)
        names = (self._spelling(str(name)) for name in parameters)
        real = (self._real_names.get(name, name) for name in names)
        respelled = dict(zip(real, parameters.values(), strict=True))
        return respelled if len(respelled) == len(parameters) else dict(parameters)

    async def _validated(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """`_validate`, for callers on the event loop."""
        if isinstance(self._validator, TypeValidator):  # only a JSON Schema's patterns can be slow
            return self._validate(parameters)
        return await unblocking(self._validate, parameters)

    def _validate(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """The function's keywords. A ValueError is for the model to read. Any other is a validator's bug."""
        try:
            try:
                return dict(self._validator.validate(to_json(parameters)))
            except ValueError:
                meant = mended(dict(parameters), Shape.of(self._validator.schema))
                if meant == parameters:
                    raise
            return dict(self._validator.validate(to_json(meant)))
        except (ValueError, GadgetError) as problem:
            required = self._shown_schema.get("required", ())
            names = [n if n in required else f"{n} (optional)" for n in self._shown_schema["properties"]]
            takes = f"It takes: {', '.join(names)}." if names else "It takes no parameters."
            raise ValueError(f"Invalid parameters for {self.name}: {problem}. {takes}") from None


class WebSearch(Gadget[[], None]):
    """The provider's own web search, which shows as `hosted_call` and `citation` events."""

    def __init__(self, *, enabled: EnabledRule = True) -> None:
        def web_search() -> None:
            """Search the web."""
            raise GadgetError("The provider runs WebSearch. Put it in an agent's gadgets.")

        super().__init__(execute=web_search, name="WebSearch", enabled=enabled)


def _check_body(execute: object) -> None:
    """Refuse what can be called, but would silently do something other than its author meant."""
    if not callable(execute):
        raise UsageError(f"{execute!r} is not a gadget. Pass a typed function, or a Gadget.")
    if isinstance(execute, type):
        raise UsageError(f"{execute.__name__} is a class, not a gadget. Pass an instance's gadgets.")
    if inspect.isasyncgenfunction(execute):
        raise UsageError(
            f"{execute!r} yields, and a gadget has one result. Return it, and report on the way with "
            "GadgetContext.progress."
        )
    if isinstance(execute, functools.partial) and isinstance(execute.func, Gadget):
        raise UsageError(
            f"A partial of the gadget {execute.func.name!r} would lose its options, such as needs_approval. "
            "Give them again: gadget(partial(the_gadget.execute, ...), name=..., needs_approval=...)."
        )


def _given_validator(schema: type[Any] | dict[str, Any], name: str) -> Validator:
    what = f"The schema of the gadget {name!r}"
    validator: Validator
    if isinstance(schema, dict):
        validator = SchemaValidator({"type": "object", **schema}, what)
    else:
        from pydantic import BaseModel

        if not (isinstance(schema, type) and issubclass(schema, BaseModel)):
            raise UsageError(f"{what} must be a pydantic model class or a JSON Schema dict; got {schema!r}.")
        try:
            validator = TypeValidator(schema)
        except TypeError as error:
            raise UsageError(f"{what} has a field with no usable type: {error}.") from None
    if "object" not in Shape.of(validator.schema).types:
        raise UsageError(f"{what} must describe an object, with a property for each parameter.")
    return validator


@overload
def gadget(function: Callable[P, R], /, **options: Unpack[GadgetOptions]) -> Gadget[P, R]: ...
@overload
def gadget(**options: Unpack[GadgetOptions]) -> Callable[[Callable[P, R]], Gadget[P, R]]: ...
def gadget(function: Callable[..., Any] | None = None, /, **options: Unpack[GadgetOptions]) -> Any:
    """Make a typed function a gadget. Use it bare, or with any of `Gadget`'s options."""
    check_names(options, GadgetOptions.__annotations__, "gadget option")
    if function is None:
        return functools.partial(gadget, **options)
    if isinstance(function, Gadget):
        return function.with_options(**options)
    return Gadget(execute=function, **options)
