"""What each model takes, as rows of one table. No wire looks at a model's name."""

import re
from functools import lru_cache
from typing import Literal, NamedTuple

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


class Family(NamedTuple):
    """The defaults are for a model that we know nothing of: it is sent what the user asked for."""

    maker: str = ""  # as its prefix
    efforts: tuple[str, ...] | None = None  # empty if it takes no reasoning setting
    budget: Literal["never", "if given", "always"] = "never"  # when reasoning goes as a number of tokens
    reasons: bool = False  # it does so unless told not to
    off: str = "disabled"  # Claude's kind of thinking for the effort "none"
    notes: bool = False  # it writes its notes between calls as thinking, which is hidden unless asked for
    binds: bool = False  # its thinking is valid only while all that came before it is unchanged
    replays: bool = True  # its thinking is sent back
    temperature: Literal["never", "unless reasoning", "always"] = "always"
    window: int | None = None  # where the price library has none
    max_tokens: int = 32_000  # for a wire that requires a limit
    schemas: Literal["never", "alone", "beside tools"] = "beside tools"
    eager: bool = True  # Claude can be asked to stream a call's arguments unchecked
    responses: bool = False  # on Chat Completions, it refuses tools while it reasons
    instructions: bool = True  # Responses' field of that name is inside the cached prefix
    joins: bool = False  # a tool can be declared in mid-conversation, which keeps the cached prefix
    images: bool = True
    documents: bool = True
    early: bool = False  # Gemini before 3: no signatures, no media in results, no search beside tools


_LOW_TO_HIGH, _LOW_TO_XHIGH, _LOW_TO_MAX = EFFORTS[2:5], EFFORTS[2:6], EFFORTS[2:]
_NONE_TO_MAX = ("none", *_LOW_TO_MAX)

_CLAUDE = Family(
    "anthropic", _LOW_TO_MAX, reasons=True, notes=True, binds=True, temperature="never", joins=True
)
_CLAUDE_5 = Family("anthropic", _NONE_TO_MAX, temperature="never")
_CLAUDE_4 = Family("anthropic", EFFORTS, "always", temperature="unless reasoning")
_GPT = Family("openai", _LOW_TO_MAX, reasons=True, temperature="unless reasoning", responses=True, joins=True)
_GPT_5 = _GPT._replace(efforts=_LOW_TO_HIGH, responses=False, joins=False)
_GPT_4 = Family("openai", ())
_GEMINI = Family("gemini", _LOW_TO_HIGH, "if given", window=1_048_576)
_GEMINI_2 = Family("gemini", EFFORTS, "always", schemas="alone", early=True)
_TEXT = Family(images=False, documents=False)

# The first match counts. A maker's last row is for its newest models, and for those still to come.
_FAMILIES = {
    r"claude-3(?![-.]7)": _CLAUDE_4._replace(efforts=(), max_tokens=4_096, schemas="never"),
    r"claude-(3|(sonnet|opus)-4(?![-.][5-9]))": _CLAUDE_4._replace(schemas="never"),
    r"claude-\w+-4[-.]5": _CLAUDE_4,
    r"claude-\w+-4[-.]6": _CLAUDE_4._replace(efforts=("none", *_LOW_TO_HIGH, "max"), budget="if given"),
    r"claude-opus-(4[-.]8|5(?![-.]\d\b))": _CLAUDE_5._replace(joins=True),
    r"claude-(sonnet|opus)-(4|5(?![-.]\d\b))": _CLAUDE_5,
    r"claude-haiku-5": _CLAUDE._replace(efforts=_NONE_TO_MAX, notes=False),
    r"claude-sonnet-5[-.]5": _CLAUDE._replace(efforts=_NONE_TO_MAX, off="between_tools"),
    r"claude-": _CLAUDE,
    r"gpt-oss": _TEXT._replace(efforts=_LOW_TO_HIGH),
    r"gpt-(3|4$|4-(?!turbo))": _GPT_4._replace(schemas="never", images=False, documents=False),
    r"gpt-4-turbo": _GPT_4._replace(schemas="never", documents=False),
    r"(chat)?gpt-(4|5-chat)": _GPT_4,
    r"o[13]-mini": _GPT_5._replace(images=False, documents=False),
    r"o[134](-|$)|gpt-5(\.1)?-codex": _GPT_5,
    r"gpt-5\.\d-chat": _GPT_5._replace(efforts=("medium",)),
    r"gpt-5-pro": _GPT._replace(efforts=("high",), joins=False),
    r"gpt-5\.\d-pro": _GPT._replace(efforts=EFFORTS[3:6], joins=False),
    r"gpt-5\.\d-codex": _GPT._replace(efforts=_LOW_TO_XHIGH, joins=False),
    r"gpt-5(?!\.)": _GPT_5._replace(efforts=EFFORTS[1:5]),
    r"gpt-5\.1": _GPT_5._replace(efforts=("none", *_LOW_TO_HIGH), reasons=False),
    r"gpt-5\.[23]": _GPT_5._replace(efforts=("none", *_LOW_TO_XHIGH), reasons=False),
    r"gpt-5\.4": _GPT._replace(efforts=("none", *_LOW_TO_XHIGH), reasons=False),
    r"gpt-5\.5": _GPT._replace(efforts=("none", *_LOW_TO_XHIGH)),
    r"gpt-(5|6-sol|6-luna|6\.1-terra)": _GPT._replace(efforts=_NONE_TO_MAX),
    r"gpt-6(?!\.[2-9])": _GPT,
    r"gpt-\d": _GPT._replace(instructions=False),
    r"gemini-2\.5-pro": _GEMINI_2._replace(efforts=EFFORTS[1:]),
    r"gemini-2\.5": _GEMINI_2,
    r"gemini-[12]\.": _GEMINI_2._replace(efforts=()),
    r"gemini-3-pro": _GEMINI._replace(efforts=("low", "high")),
    r"gemini-(3(\.[1-6])?-flash|flash-lite)": _GEMINI._replace(efforts=EFFORTS[1:5]),
    r"gemini-(3|flash|pro)": _GEMINI,
    r"gemini-4-(hydrogen|neon)": Family("gemini", _LOW_TO_XHIGH),
    r"gemini-": Family("gemini", _LOW_TO_HIGH),
    r"mistral-large-(4|latest)": Family(efforts=_LOW_TO_HIGH),
    r"magistral-|mistral-(small|medium)-(latest|26|3[-.]5|4)": Family(efforts=("none", "high")),
    r"codestral|deepseek-(chat|reasoner|r1|v3)|llama-?3\.[13]": _TEXT,
}

UNKNOWN = Family()
# What OpenAI's own host is taken to serve under a name that no row knows.
UNKNOWN_GPT = _GPT._replace(efforts=None, responses=False, joins=False)

DEFAULTS = {"anthropic": "sonnet", "openai": "gpt5", "gemini": "flash"}
GPT_4O_ENDS = "2027-01-14"
# From the providers' SDKs. The first match counts, and an empty date has passed.
_RETIREMENTS = {
    r"claude-(3|(sonnet|opus)-4(?![-.][5-9])|sonnet-4[-.]5)": "",
    r"claude-opus-4[-.]5": "2027-01-22",
    r"gpt-(3|4$|4-|4\.1-nano|4o-2024-05|4o.*-preview)|o[134](-|$)|gemini-[12]\.|chatgpt-4o|codex-mini": "",
    r"gpt-5(-mini|-nano|-pro)?(-2025|$)|gpt-5(\.[1-3])?-chat|gpt-5\.1-codex": "",
    r"gpt-4(o|\.1)": GPT_4O_ENDS,
    r"gpt-5\.1(-2025|$)|gpt-5\.4-nano": "2027-04-01",
}


@lru_cache(maxsize=256)
def family_of(model: str) -> Family:
    return next((family for pattern, family in _FAMILIES.items() if _is(pattern, model)), UNKNOWN)


def retirement(model: str, *, announced: bool) -> str:
    """A sentence on a model that was not found, if the table or the provider says that it is retired."""
    date = next((date for pattern, date in _RETIREMENTS.items() if _is(pattern, model)), None)
    if date is None and not announced:
        return ""
    successor = DEFAULTS.get(family_of(model).maker)
    other = f"another, such as {successor!r}" if successor else "one from the provider's current list"
    return f" {model} is retired{f' from {date} on' if date else ''}. Use {other}."


def _is(pattern: str, model: str) -> bool:
    """Hosts put their own words first, as in `anthropic/claude-…` and `us.anthropic.claude-…`."""
    return re.search(rf"(?:^|[/.:])(?:{pattern})", model.lower()) is not None
