"""The ways in which one model can be asked, and what its server's refusals teach about them."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import SplitResult

from midstream._core.errors import ContextTooLongError, ModelError, UsageError
from midstream._core.model import Request
from midstream._models.failures import names_a_model, says
from midstream._models.hosts import Target
from midstream._models.wire import Wire

_NOT = (
    r"(unsupported|not (\w+ )?(support|enabled|allowed|permitted|work)|only supported|un(known|recognized))"
)
_NO_RESPONSES = rf"responses.{{0,60}}{_NOT}|{_NOT}.{{0,60}}responses"

_THINKING = r"invalid .?signature.? in|bound to a different|blocks.{0,60}be modified|container.{0,80}expired"
_SCHEMA = (
    r"response.?(format|schema)|json.?(schema|object|mode)|structured.output|(text|config)\.format"
    r"|grammar|guided|constrained decoding"
)
_JOINING = r"tool.(addition|changes)|defer_loading|additional_tools|role.{0,20}system|beta (flag|header)"
_TEMPERATURE = rf"temperature.{{0,60}}({_NOT}|deprecated|may only be)|{_NOT}.{{0,30}}temperature"
_REASONING = (
    rf"not support thinking|(reasoning_effort|encrypted content)\W+is {_NOT}"
    rf"|{_NOT} [\w ]*(parameter|argument).{{0,15}}reasoning[._]effort"
)
_IMAGE = (
    rf"support (image|vision|multi.?modal)|(image.input|image_url|vision)s? (is |are )?{_NOT}"
    r"|not a multi.?modal|variant .image_url|content must be a string"
)
_DOCUMENT = (
    rf"{_NOT} (content\S*.type|(part|variant).{{0,10}}file)|support (file|pdf|document)s?\b"
    rf"|(file|pdf|document) (input|content)s? (is |are )?{_NOT}|either 'text' or 'image_url'"
)

# Words of a refusal, and the fields of `Family` that they correct. The request is then sent again.
_LESSONS: dict[str, dict[str, Any]] = {
    _THINKING: {"replays": False},
    _SCHEMA: {"schemas": "never"},
    _JOINING: {"joins": False},
    "eager_input_streaming": {"eager": False},
    rf"adaptive thinking is {_NOT}": {"notes": False, "budget": "always"},
    _TEMPERATURE: {"temperature": "never"},
    _REASONING: {"efforts": ()},
    _IMAGE: {"images": False, "documents": False},
    _DOCUMENT: {"documents": False},
}


class Route(NamedTuple):
    wire: Wire
    target: Target
    base_url: SplitResult

    @property
    def url(self) -> str:
        return _joined(self.base_url, self.wire.path(self.base_url.path, self.target))

    def corrected(self, **fields: Any) -> "Route":
        return self._replace(target=self.target._replace(family=self.target.family._replace(**fields)))


class Routes:
    """`routes` are in order of preference. `current` is the last one that the server accepted."""

    def __init__(self, routes: list[Route], *, official: bool = False) -> None:
        self.current = routes[0]
        self._routes = routes
        self._official = official

    def first(self, request: Request) -> Route:
        if not request.web_search:
            return self.current
        for route in (self.current, *self._routes):
            if _serves(route, request):
                return route
        target = self.current.target
        raise UsageError(
            f"{target.host.name}:{target.model} has no web search. Leave WebSearch out, or use a model at "
            "Anthropic, OpenAI (on Responses), Gemini or OpenRouter."
        )

    def others(self, route: Route, request: Request, failure: ModelError) -> Iterator[Route]:
        """What may work where `route` was refused."""
        if failure.status not in (400, 404, 405, 415, 422, 500, 501) or type(failure) is ContextTooLongError:
            return
        for words, fields in _LESSONS.items():
            if says(words, failure.message):
                yield route.corrected(**fields)
        if _is_absent(route, failure):
            place = [other.url for other in self._routes].index(route.url)
            for other in self._routes[place + 1 :]:
                # A server that lacks Chat Completions has a wrong address, and not another wire.
                if _serves(other, request) and (route.wire.name != "chat" or other.wire is route.wire):
                    yield other

    def accepted(self, route: Route, request: Request) -> None:
        """Remember the route, less what may have been wrong with this one request alone."""
        if route is not self.current and not (request.web_search and route.wire is not self.current.wire):
            family = self.current.target.family
            known = ["replays", "schemas"] if self._official else ["replays"]
            if family.maker:  # Its row tells which media it takes, so the fault was in the one file.
                known += "images", "documents"
            self.current = route.corrected(**{field: getattr(family, field) for field in known})


@lru_cache(maxsize=64)
def _joined(base_url: SplitResult, path: str) -> str:
    path, _, query = path.partition("?")
    query = "&".join(filter(None, (query, base_url.query)))
    return base_url._replace(path=path, query=query, fragment="").geturl()


def _serves(route: Route, request: Request) -> bool:
    return not request.web_search or route.wire.name in route.target.host.searches


def _is_absent(route: Route, failure: ModelError) -> bool:
    """Whether the server lacks the path, as when a base URL lacks its `/v1`, and not the model."""
    if route.wire.name == "responses" and says(_NO_RESPONSES, failure.message):
        return True
    return failure.status in (404, 405, 501) and not names_a_model(failure)
