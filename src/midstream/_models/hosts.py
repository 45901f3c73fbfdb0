"""The providers: their quirks, as rows of one table, and their addresses."""

import os
import re
from functools import lru_cache
from typing import Literal, NamedTuple
from urllib.parse import SplitResult, urlsplit

from midstream._core.errors import UsageError
from midstream._models.authorization import PADDING
from midstream._models.families import Family


class Host(NamedTuple):
    """A provider. The defaults are those of a plain Chat Completions server."""

    name: str  # its prefix
    base_url: str = ""  # a cloud has none: see `address`
    wire: str = "chat"
    schemas: bool = True  # it can hold its models to a schema
    searches: tuple[str, ...] = ()  # the wires on which it searches the web
    router: bool = False  # it translates for each model's maker, and has its own form for reasoning
    documents: Literal["none", "file", "file or address", "document_url"] = "file"  # on Chat Completions
    fetches: bool = True  # on Claude's wire, it takes a picture or document by its web address
    usage_unasked: bool = False  # it refuses `stream_options`
    strict_turns: bool = False  # ids are nine letters and digits, and no user's message follows a result
    reasoning_with_calls: bool = False  # a message with calls must have `reasoning_content`
    vertex: bool = False  # Claude's name is in the path, and Gemini does not return its search as parts


class Target(NamedTuple):
    """Whom a request is for. `origin` tags what must go back to that server, and to no other."""

    model: str
    host: Host
    family: Family
    origin: str


_ROWS = (
    Host("anthropic", "https://api.anthropic.com", "anthropic", searches=("anthropic",)),
    Host("openai", "https://api.openai.com/v1", "responses", searches=("responses",)),
    Host("gemini", "https://generativelanguage.googleapis.com", "gemini", searches=("gemini",)),
    Host(
        "openrouter",
        "https://openrouter.ai/api/v1",
        searches=("chat",),
        router=True,
        documents="file or address",
    ),
    Host("groq", "https://api.groq.com/openai/v1", schemas=False, documents="none"),
    Host("deepseek", "https://api.deepseek.com", schemas=False, documents="none", reasoning_with_calls=True),
    Host(
        "mistral",
        "https://api.mistral.ai/v1",
        documents="document_url",
        usage_unasked=True,
        strict_turns=True,
    ),
    Host("huggingface", "https://router.huggingface.co/v1", schemas=False, documents="none"),
    Host("ollama", "http://localhost:11434/v1", documents="none"),
    Host("azure", wire="responses", searches=("anthropic", "responses"), documents="none"),
    Host("bedrock", documents="none", fetches=False),
    Host("vertex", wire="gemini", searches=("anthropic", "gemini"), fetches=False, vertex=True),
)

HOSTS = {host.name: host for host in _ROWS}

_CLOUD_DOMAINS = (".azure.com", ".amazonaws.com", ".api.aws", ".googleapis.com")

_ENDPOINT = re.compile(r"(/chat/completions|/responses|/messages)?/*$")
_MAKERS_PATH = re.compile(r"/(openai|anthropic)(/v1)?$")
_PUBLISHERS = {"anthropic": "anthropic", "gemini": "google"}


def address(host: Host, wire: str, given: SplitResult | None) -> tuple[SplitResult, bool]:
    """The base URL, and whether it is the provider's own."""
    if not host.base_url:
        url = _vertex(wire, given) if host.vertex else _cloud(host.name, wire, given)
        return url, (url.hostname or "").endswith(_CLOUD_DOMAINS)
    variable = "GOOGLE_GEMINI_BASE_URL" if host.name == "gemini" else f"{host.name.upper()}_BASE_URL"
    own = urlsplit(host.base_url)
    url = given or _url_setting(variable) or (_ollama() if host.name == "ollama" else None) or own
    return url, url.hostname == own.hostname


def refuse_diversion(provider: str) -> None:
    """Some variables make a maker's SDK ask a cloud. Whoever set one does not want the maker asked."""
    if provider == "gemini":
        value, variable = first_setting("GOOGLE_GENAI_USE_ENTERPRISE", "GOOGLE_GENAI_USE_VERTEXAI")
        cloud = "vertex" if value.lower() in ("true", "1") else None
    elif provider == "openai":
        value, variable = first_setting("OPENAI_API_TYPE")
        cloud = "azure" if value.lower() == "azure" and not first_setting("OPENAI_BASE_URL")[0] else None
    else:
        return
    if cloud:
        raise UsageError(
            f"{variable} asks for {cloud.title()}, but the model's name asks for {provider}'s own host. "
            f"Name it '{cloud}:MODEL', or unset the variable."
        )


def _ollama() -> SplitResult | None:
    """OLLAMA_HOST may lack a scheme, a host or a port, and may be the address that the server binds."""
    value, variable = first_setting("OLLAMA_HOST")
    if not (value := value.strip("\"'")):
        return None
    bare_host = "localhost" + value if value.startswith(":") else value
    url = parsed_url(value if "://" in value else f"http://{bare_host}", variable)
    netloc = re.sub(r"^(0\.0\.0\.0|\[::\])(?=:|$)", "localhost", url.netloc)
    netloc += "" if url.port or "://" in value else ":11434"
    return url._replace(netloc=netloc, path=url.path.removesuffix("/v1") + "/v1")


def _cloud(cloud: str, wire: str, given: SplitResult | None) -> SplitResult:
    """The base URL for `wire`. One that was given may be the cloud's root, or the route of another wire."""
    url = given or (_azure(wire) if cloud == "azure" else _bedrock(wire))
    root = _MAKERS_PATH.sub("", url.path)
    if url.netloc.startswith("bedrock-mantle."):  # Only Claude and GPT have paths of their own there.
        root = "/v1" if wire == "chat" else ""
        url = url._replace(path=root)
    if "api-version=" in url.query or root.endswith("/v1") or "/deployments/" in root:
        return url
    return url._replace(path=root + ("/anthropic" if wire == "anthropic" else "/openai/v1"))


def azure_endpoint(*, for_claude: bool) -> SplitResult | None:
    if not for_claude:
        return _url_setting("AZURE_OPENAI_ENDPOINT")
    url = _url_setting("ANTHROPIC_FOUNDRY_BASE_URL")
    if url is None and first_setting("ANTHROPIC_FOUNDRY_RESOURCE")[0]:
        return urlsplit(f"https://{_name('resource', 'ANTHROPIC_FOUNDRY_RESOURCE')}.services.ai.azure.com")
    return url


def _azure(wire: str) -> SplitResult:
    if url := azure_endpoint(for_claude=wire == "anthropic") or azure_endpoint(for_claude=False):
        return url
    variable = "ANTHROPIC_FOUNDRY_RESOURCE" if wire == "anthropic" else "AZURE_OPENAI_ENDPOINT"
    raise UsageError(f"Azure needs your resource. Set {variable}, or use Midstream(base_url=...).")


def _bedrock(wire: str) -> SplitResult:
    claudes = (
        ("ANTHROPIC_BEDROCK_BASE_URL", "ANTHROPIC_BEDROCK_MANTLE_BASE_URL") if wire == "anthropic" else ()
    )
    return _url_setting(*claudes, "AWS_BEDROCK_BASE_URL", "AWS_ENDPOINT_URL_BEDROCK_RUNTIME") or urlsplit(
        f"https://bedrock-runtime.{_name('region', 'AWS_REGION', 'AWS_DEFAULT_REGION')}.amazonaws.com"
    )


def _vertex(wire: str, given: SplitResult | None) -> SplitResult:
    order = -1 if wire == "anthropic" else 1
    url = given or _url_setting(*("GOOGLE_VERTEX_BASE_URL", "ANTHROPIC_VERTEX_BASE_URL")[::order])
    if url is None or "/projects/" not in url.path:
        project = _name("project", *("GOOGLE_CLOUD_PROJECT", "ANTHROPIC_VERTEX_PROJECT_ID")[::order])
        location = _name("location", *("GOOGLE_CLOUD_LOCATION", "CLOUD_ML_REGION")[::order])
        hosts = {"global": "aiplatform", "us": "aiplatform.us.rep", "eu": "aiplatform.eu.rep"}
        url = url or urlsplit(f"https://{hosts.get(location, f'{location}-aiplatform')}.googleapis.com")
        root = re.sub(r"/v1\w*$", "", url.path) + ("/v1beta1" if wire == "gemini" else "/v1")
        url = url._replace(path=f"{root}/projects/{project}/locations/{location}")
    root = url.path.partition("/publishers")[0]
    return url._replace(path=f"{root}/publishers/{_PUBLISHERS.get(wire, 'openai/v1')}")


def _name(what: str, *variables: str) -> str:
    """A setting that becomes part of a URL. Only a project, which is in the path, may hold `.` or `:`."""
    value, variable = first_setting(*variables)
    if not value:
        raise UsageError(f"The cloud's {what} is not set. Set {' or '.join(variables)}.")
    if not re.fullmatch(r"\w[\w.:-]*" if what == "project" else r"\w[\w-]*", value, re.ASCII):
        raise UsageError(f"{variable} is not the name of a {what}, which has letters, digits and hyphens.")
    return value.lower()


def first_setting(*variables: str) -> tuple[str, str]:
    """The first of these variables that is set: its value, and its name."""
    for variable in variables:
        if value := os.environ.get(variable, "").strip(PADDING):
            return value, variable
    return "", ""


def _url_setting(*variables: str) -> SplitResult | None:
    value, variable = first_setting(*variables)
    return parsed_url(value, variable) if value else None


@lru_cache(maxsize=32)
def parsed_url(url: str, source: str) -> SplitResult:
    try:
        address = urlsplit(url.strip(PADDING))
        valid = address.scheme in ("http", "https") and address.hostname and address.port != 0
    except ValueError:
        valid = False
    if not valid:
        # The value is not repeated: it may be a key that was set in the wrong place.
        raise UsageError(f"{source} is not an http or https URL, such as http://localhost:8000/v1.")
    return address._replace(path=_ENDPOINT.sub("", address.path))
