"""Reasoning and calls that arrive as text in a model's own format, because its server did not parse them."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any

from midstream._core.model import Request, ThinkingDelta
from midstream._parsing.block_values import read_parameters
from midstream._parsing.json_values import JsonEnd, parse_json
from midstream._protocols.items import CallClosed, CallOpened, CallText, Item, Retracted, Signature

_THINKING = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "[THINK]": "[/THINK]",
    "◁think▷": "◁/think▷",
    "<seed:think>": "</seed:think>",
    "<mm:think>": "</mm:think>",
    "<|channel>thought": "<channel|>",
}
# At the start of a line, or straight after a word or a sentence. Prose that names the tag sets it off.
_LONE_CLOSER = re.compile(rf"(?<![^\w.!?\n])(?:{'|'.join(map(re.escape, _THINKING.values()))})")
_FENCES = ("```", "~~~")
_FIRST_OF_TAG = "<[`~◁"
_MAY_BE_TAG = re.compile(rf"\n[{re.escape(_FIRST_OF_TAG)}]")
_BEFORE_TAG = re.compile(rf"\n(?=[{re.escape(_FIRST_OF_TAG)}]|\Z)")

Call = tuple[str, dict[str, Any]]

# Of Hermes and Qwen, Llama, Mistral, Claude, Kimi and Granite, gpt-oss, MiniMax and DeepSeek.
TAGS = (
    "<tool_call>",
    "<tool_calls>",
    "<function=",
    "<|python_tag|>",
    "[TOOL_CALLS]",
    "<function_call",
    "<invoke name=",
    "<|tool_call",
    "<|channel|>commentary to=",
    "<|start|>assistant",
    "<|python_start|>",
    "<tool_use>",
    "<minimax:tool_call>",
    "<\uff5ctool",
    "<\uff5cDSML",
)
_PROSE_TAGS = (*_THINKING, *_FENCES)
_ALL_TAGS = (*_PROSE_TAGS, *TAGS)
_TAG = re.compile("|".join([*map(re.escape, TAGS), "<(?:tool_call|function) name=", "<start_function_call>"]))
_WRAPPING = re.compile(r"(?:\s|[,;]|</?tool_calls?>|</?function_calls?>|<\|python_tag\|>|\[TOOL_CALLS\])*+")
_FUNCTION = re.compile(r"<function=([\w-]+)>(.*?)</function>", re.DOTALL)
_PARAMETER = re.compile(r"\s*<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*", re.DOTALL)
_CODE = re.compile(
    r"(```|~~~)(?!tool_).*?(?:\1|\Z)|`[^`\n]+`|^ {0,3}>.*?$|^ {4}[<{].*?$", re.DOTALL | re.MULTILINE
)
# Code that is the whole reply, or that ends it after the model has said what it is about to do.
_FENCED = re.compile(
    r"(?:(?=[^`]*?\b(?:I(?:'ll| will|'m going| need)|Let me) (?!show|explain|give|write))[^`]*)?"
    r"```(?:json|xml)?\s*([\[{<][^`]*)```"
)
ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_NAME_KEYS = "name|tool|tool_name|function|action"
_JSON_START = re.compile(
    rf"""(?:\[\s*)?\{{\s*["'](?:{_NAME_KEYS}|type|id|tool_call\w*|function_call|arguments|parameters)["']"""
)
_OTHER_JSON = re.compile(r"\{|\[(?![A-Z])")
_JSON_NAME = re.compile(rf"""["'](?:{_NAME_KEYS})["']\s*:\s*["'](?:functions\.)?([\w-]+)["']""")
_JSON_ARGUMENTS = re.compile(rf"""["']\w*(?:{"|".join(ARGUMENT_KEYS)})["']\s*:""")
# A reply that is all one call, in a syntax other than JSON's. The group that matches is the name.
_BARE_CALL = re.compile(
    r"\[?(?:(?:commentary )?to=|call:)?(?:functions\.)?([\w-]+)(?:\(.*\)\]?|(?::\d+| json)?\s*\{.*\})"
    r"|<([\w-]+)[ >/].*>|(?:Thought:[^\n]*\s+)?Action: ([\w-]+)\s+Action Input:.*",
    re.DOTALL,
)
_SENTENCE_END = re.compile(r"(?:\A|\n|[.:!?]) *\Z")
_ONLY_MARKUP = re.compile(r"(?:\s|[\]}]|<[^<>]*>|\[/?[A-Z_]+\])*+")


class TagFilter:
    """Takes reasoning out of the text, and holds back all that follows the tag of a call, if it `may_call`.

    A tag counts at the start of a line, outside code fences and blocks. Anywhere else it is being quoted.
    """

    def __init__(
        self,
        request: Request,
        prose: Callable[[str, list[Item]], None],
        in_block: Callable[[], bool],
        *,
        may_call: bool,
    ) -> None:
        self.idle = True  # not in reasoning, and nothing is kept back
        self.saw_reasoning = False
        self._request = request
        self._prose = prose
        self._in_block = in_block
        self._tags = _ALL_TAGS if may_call else _PROSE_TAGS
        self._undecided = ""
        self._held: list[str] = []
        self._closer: str | None = None  # while in reasoning
        self._at_start = True
        self._at_line_start = True
        self._fence: str | None = None  # while in one
        self._said = False
        self._doubtful: list[str] = []  # reasoning that follows prose, which it may be if it never closes

    def passes(self, text: str) -> bool:
        """Whether `text` is plainly prose, as most is. It then counts as read."""
        if not (text and self.idle) or ("\n" in text and _MAY_BE_TAG.search(text)):
            return False
        if self._at_line_start:
            if text[0] in _FIRST_OF_TAG or (self._at_start and text[0].isspace()):
                return False
            self._at_start, self._said = False, True
        self._at_line_start = text[-1] == "\n"
        return True

    def feed(self, text: str, out: list[Item]) -> None:
        if self.passes(text):
            self._prose(text, out)
            return
        text, self._undecided, position = self._undecided + text, "", 0
        while position < len(text):
            if self._held:
                self._held.append(text[position:])
                break
            if self._closer:
                position = self._read_reasoning(text, position, self._closer, out)
            else:
                position = self._read_prose(text, position, out)
        self.idle = not (self._closer or self._held or self._undecided)

    @property
    def holds_text(self) -> bool:
        return bool(self._held or self._undecided or self._doubtful)

    def release(self, out: list[Item]) -> str:
        """No more text can complete what was kept back. Gives the part of it that is not reasoning."""
        text = "".join(self._held) + self._undecided
        self._held, self._undecided = [], ""
        if self._doubtful:
            text, self._doubtful, self._closer = "".join(self._doubtful) + text, [], None
        if self._closer and text:
            out.append(ThinkingDelta(text))
        return "" if self._closer else text

    @cached_property
    def _asked_to_think(self) -> bool:
        """Prompts often ask for this tag, and the program then reads it from the text."""
        prompts = (message.text for message in self._request.messages if message.role == "user")
        return any("<thinking>" in text for text in (self._request.system, *prompts))

    def _read_prose(self, text: str, position: int, out: list[Item]) -> int:
        start = position
        if self._at_start:
            start = len(text) - len(text[position:].lstrip())
            position = start if self.saw_reasoning else position
        if self._at_line_start and not self._in_block():
            for tag in (self._fence,) if self._fence else self._tags:
                if text.startswith(tag, start) and not (tag == "<thinking>" and self._asked_to_think):
                    return self._on_tag(tag, text, position, start, out)
                if len(text) - start < len(tag) and tag.startswith(text[start:]) and start - position < 64:
                    self._undecided = text[position:]
                    return len(text)
        line_break = _BEFORE_TAG.search(text, start)
        end = line_break.end() if line_break else len(text)
        self._at_start, self._at_line_start = False, line_break is not None
        self._said = True
        self._prose(text[position:end], out)
        return end

    def _on_tag(self, tag: str, text: str, position: int, start: int, out: list[Item]) -> int:
        if tag in _THINKING:
            self._closer, self.saw_reasoning = _THINKING[tag], True
            self._doubtful = [tag] if self._said else []
            return start + len(tag)
        if tag in _FENCES:
            self._fence, self._at_start, self._at_line_start = None if self._fence else tag, False, False
            return self._read_prose(text, position, out)
        self._held.append(text[position:])
        return len(text)

    def _read_reasoning(self, text: str, position: int, closer: str, out: list[Item]) -> int:
        end = text.find(closer, position)
        if end < 0:
            end = text.rfind(closer[0], max(position, len(text) - len(closer)))
            end = end if end >= 0 and closer.startswith(text[end:]) else len(text)
            self._undecided = text[end:]
        else:
            self._closer, self._doubtful, self._at_start, self._at_line_start = None, [], True, True
        if end > position:
            out.append(ThinkingDelta(text[position:end]))
            self._doubtful += [text[position:end]] if self._doubtful else []
        return len(text) if self._closer else end + len(closer)


def prose_of(items: list[Item]) -> str:
    return "".join([item for item in items if isinstance(item, str)])


def has_closer(text: str) -> bool:
    return any(map(text.__contains__, _THINKING.values()))


def lone_closer(text: str) -> re.Match[str] | None:
    """A tag that closes reasoning which no tag opened, unless it is only quoted."""
    if not (found := has_closer(text) and _LONE_CLOSER.search(text)):
        return None
    before = text[: found.start()]
    in_code = before.count("`") % 2 or before.count("~~~") % 2
    in_json = before.lstrip()[:1] in ("{", "[", '"') and not before.endswith("\n")
    return None if in_code or in_json or any(opener in before for opener in _THINKING) else found


def retract_reasoning(said: str, items: list[Item]) -> bool:
    """If a closing tag shows with no opening one, take back the prose and drop the calls before it."""
    text = said + prose_of(items)
    if not (found := lone_closer(text)):
        return False
    end, length = 0, len(said)
    for item in items:
        if isinstance(item, str):
            length += len(item)
        elif length >= found.end():
            break
        end += 1
    items[:end] = [
        Retracted("The text so far was the model's reasoning."),
        ThinkingDelta(text[: found.start()]),
        *(item for item in items[:end] if not isinstance(item, str | CallOpened | CallText | CallClosed)),
        text[found.end() : length].lstrip(),
    ]
    return True


def whole_calls(text: str, gadgets: Mapping[str, Signature]) -> list[Call]:
    """The calls, if the text is nothing but well-formed calls of offered gadgets. That alone is certain."""
    calls: list[Call] = []
    position = 0
    with suppress(ValueError):
        while (gap := _WRAPPING.match(text, position)) and gap.end() < len(text):
            if function := _FUNCTION.match(text, gap.end()):
                calls.append(_tagged_call(function[1], function[2], gadgets))
                position = function.end()
            elif text[gap.end()] in "{[" and (end := JsonEnd().feed(text, gap.end())):
                value = parse_json(text[gap.end() : end])
                calls += (_json_call(item, gadgets) for item in (value if type(value) is list else [value]))
                position = end
            else:
                return []
        return calls
    return []


def may_hold_call(text: str, gadgets: Mapping[str, Signature], *, bare_json: bool) -> bool:
    """Whether the text seems to make a call, rather than to quote one in a sentence or as code."""
    text = text.strip()
    if text.endswith("```") and (fenced := _FENCED.fullmatch(text)):
        text = fenced[1].strip()
    if (bare := _BARE_CALL.fullmatch(text)) and bare[bare.lastindex or 0] in gadgets:
        return True
    if not any(mark in text for mark in ("<", "[", "{", "```tool_")):
        return False  # spares plain prose the searches below
    if _OTHER_JSON.match(text) and not _JSON_START.match(text):
        text = text[JsonEnd().feed(text) or 0 :]  # JSON that is no call may have anything in it
    prose = _CODE.sub("code", text)
    for tag in _TAG.finditer(prose):
        is_named = tag[0].endswith((">", "]")) and re.match(r" [a-z]+ ", prose[tag.end() : tag.end() + 40])
        if not is_named and (_begins_sentence(prose, tag.start()) or prose.endswith((">", "}"))):
            return True
    return "```tool_" in prose or (bare_json and _has_json_call(prose, gadgets))


def is_loose_call(text: str, gadgets: Mapping[str, Signature]) -> bool:
    """Whether the text is a gadget's name and all that it needs, in JSON with no key for the arguments."""
    with suppress(ValueError):
        if text.startswith("{") and (given := parse_json(text)):
            name, parameters = next(iter(given.items())) if len(given) == 1 else ("", None)
            if not isinstance(parameters, dict):
                name, parameters = str(given.pop("name", None) or given.pop("tool", None)), given
            if name in gadgets:
                schema = gadgets[name]._spec.schema
                return {*schema.get("required", ())} <= parameters.keys() <= {*schema.get("properties", ())}
    return False


def _has_json_call(prose: str, gadgets: Mapping[str, Signature]) -> bool:
    end = 0
    while start := _JSON_START.search(prose, end):
        end = JsonEnd().feed(prose, start.start()) or len(prose)
        value = prose[start.start() : end]
        name = _JSON_NAME.search(value)
        stands_alone = _begins_sentence(prose, start.start()) or _ONLY_MARKUP.fullmatch(prose, end)
        if name and name[1] in gadgets and stands_alone:
            is_definition = value[name.end() :].lstrip(", \n").startswith('"description"')
            if _JSON_ARGUMENTS.search(value) and not is_definition:
                return True
    return False


def _begins_sentence(prose: str, position: int) -> bool:
    return bool(_SENTENCE_END.search(prose, max(0, position - 8), position))


def _json_call(value: Any, gadgets: Mapping[str, Signature]) -> Call:
    if isinstance(value, dict):
        fields = dict(value["function"] if isinstance(value.get("function"), dict) else value)
        name = fields.pop("name", None) or fields.pop("tool", None)
        keys = fields.keys() - {"type", "id"}
        if isinstance(name, str) and name in gadgets and len(keys) == 1 and keys <= {*ARGUMENT_KEYS}:
            given = fields[keys.pop()]
            if isinstance(parameters := parse_json(given) if isinstance(given, str) else given, dict):
                return name, gadgets[name]._respell(parameters)
    raise ValueError("it is no call of an offered gadget")


def _tagged_call(name: str, body: str, gadgets: Mapping[str, Signature]) -> Call:
    if body.lstrip().startswith("{") or not body.strip() or name not in gadgets:
        return _json_call({"name": name, "arguments": body.strip() or "{}"}, gadgets)
    arguments, position = [], 0
    while position < len(body):
        parameter = _PARAMETER.match(body, position)
        if parameter is None or "<parameter=" in parameter[2]:
            raise ValueError("its parameters are malformed")
        arguments.append((gadgets[name]._spelling(parameter[1]), parameter[2]))
        position = parameter.end()
    return name, gadgets[name]._respell(read_parameters(arguments, gadgets[name]._spec.schema))
