"""The providers' rules, for `Server(strict(script))`: a request that they would refuse gets their 400.

The rules are written from the providers' documents and SDKs, and share nothing with the library's tables.
A model that is not listed is held only to its wire's rules. `script.refusals` lists what was refused.
"""

import hashlib
import json
import re
from dataclasses import replace

from support.server import HttpError, RawReply, Thinking

LOW_TO_MAX = {"low", "medium", "high", "xhigh", "max"}

# The kinds of thinking that each takes. All of them bind their thinking, and refuse a temperature.
CLAUDE = {
    "claude-haiku-5-5": {"adaptive", "disabled"},
    "claude-sonnet-5-5": {"adaptive", "between_tools"},
    "claude-sonnet-5-6": {"adaptive"},
    "claude-opus-5-5": {"adaptive"},
    "claude-opus-5-6": {"adaptive"},
}
GPT = {"gpt-4o": set(), "gpt-5.6-sol": {"none", *LOW_TO_MAX}, "gpt-6.3-astra": LOW_TO_MAX}
GEMINI = {name: {"LOW", "MEDIUM", "HIGH"} for name in ("gemini-flash-latest", "gemini-pro-latest")}


class Refusal(Exception):
    pass


def require(condition, words):
    if not condition:
        raise Refusal(words)


def strict(script):
    """`script` is a list of replies or a function. A refused request takes no reply from a list."""
    replies = iter(()) if callable(script) else iter(script)

    def answer(request):
        try:
            RULES[request.wire](request)
        except Refusal as refusal:
            answer.refusals.append(str(refusal))
            return HttpError(400, {"error": {"type": "invalid_request_error", "message": str(refusal)}})
        reply = script(request) if callable(script) else next(replies)
        if request.wire != "anthropic" or isinstance(reply, str | HttpError | RawReply):
            return reply
        signature = _signature(request.body, request.turns)
        return [replace(item, signature=signature) if isinstance(item, Thinking) else item for item in reply]

    answer.refusals = []
    return answer


def _signature(body, messages):
    tools = [tool for tool in body.get("tools", ()) if not tool.get("defer_loading")]
    return hashlib.sha256(json.dumps([body.get("system"), tools, messages]).encode()).hexdigest()


def _tool_additions(request):
    tools, added = request.body.get("tools", ()), []
    roles = [None, *(message["role"] for message in request.turns), "assistant"]
    for place, message in enumerate(request.turns):
        if message["role"] == "system":
            require(roles[place : place + 3 : 2] == ["user", "assistant"], "A system message is misplaced.")
            require("tool-changes" in request.headers.get("anthropic-beta", ""), "Unknown kind of block.")
            added += [block["tool"]["name"] for block in message["content"]]
    deferred = [tool["name"] for tool in tools if tool.get("defer_loading")]
    require(sorted(added) == sorted(deferred), "A tool is added and not declared, or never added.")
    require(not tools or len(deferred) < len(tools), "At least one tool must not be deferred.")


def _anthropic(request):
    body, messages = request.body, request.turns
    thinking, kinds = body.get("thinking", {}), CLAUDE.get(body.get("model"))
    if kinds:
        require("temperature" not in body, "`temperature` is deprecated for this model.")
        require(thinking.get("type", "adaptive") in kinds, "This thinking.type is not supported.")
    require(body.get("output_config", {}).get("effort", "low") in LOW_TO_MAX, "Unknown effort.")
    require(thinking.get("type") in ("adaptive", "enabled") or "display" not in thinking, "Extra `display`.")
    if thinking.get("type") == "enabled":
        require(1024 <= thinking["budget_tokens"] < body["max_tokens"], "budget_tokens is out of range.")
        require("temperature" not in body, "`temperature` may only be set to 1 when thinking is enabled.")
    require("container" not in body or "code_execution" in str(body.get("tools")), "No tool for `container`.")
    answered = {block.get("tool_use_id") for message in messages for block in message["content"]}
    asked, searches, found = [], set(), set()
    _tool_additions(request)
    roles = [message["role"] for message in messages if message["role"] != "system"]
    require(
        all(role == ("user", "assistant")[n % 2] for n, role in enumerate(roles)), "Roles must alternate."
    )
    for place, message in enumerate(messages):
        blocks = message["content"]
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        require(results == asked, "`tool_use` ids were found without `tool_result` blocks after them.")
        require(all(block["type"] == "tool_result" for block in blocks[: len(results)]), "Results go first.")
        asked = [block["id"] for block in blocks if block["type"] == "tool_use"]
        only_results_follow = all(
            block["type"] == "tool_result" for later in messages[place + 1 :] for block in later["content"]
        )
        for block in blocks:
            require(block["type"] != "text" or block["text"].strip(), "Text blocks must be non-empty.")
            if block["type"] == "server_tool_use":
                require(block["id"] in answered or only_results_follow, "A server's tool use has no result.")
                searches.add(block["id"])
            if block["type"] == "web_search_tool_result":
                require(block["tool_use_id"] in searches, "A result has no `server_tool_use` before it.")
                found |= {hit["url"] for hit in block["content"] if isinstance(hit, dict)}
            for citation in block.get("citations", ()):
                require(citation["url"] in found, "Could not find search result for citation index.")
            if block["type"] == "thinking" and kinds:
                require(
                    block["signature"] == _signature(body, messages[:place]),
                    f"messages.{place}.content.0: Invalid `signature` in `thinking` block. "
                    "The block is bound to a different conversation.",
                )
    require(not asked, "`tool_use` ids were found without `tool_result` blocks after them.")


def _gpt(body, effort):
    efforts = GPT.get(body["model"])
    if efforts is not None:
        require(effort is None or effort in efforts, f"Unsupported value: the effort {effort!r}.")
        sampled = not efforts or effort == "none"
        require(sampled or "temperature" not in body, "Unsupported parameter: 'temperature'.")
    return efforts


def _responses(request):
    body, items = request.body, request.turns
    efforts = _gpt(body, body.get("reasoning", {}).get("effort"))
    require(efforts != set() or "include" not in body, "Encrypted content is not supported with this model.")
    require(body.get("max_output_tokens", 16) >= 16, "max_output_tokens is below its minimum.")
    kinds = [item.get("role") or item["type"] for item in items]
    for kind, following in zip(kinds, [*kinds[1:], "user"], strict=True):
        alone = kind == "reasoning" and following in ("user", "function_call_output")
        require(not alone, "An item of type 'reasoning' was provided without its required following item.")
    calls, outputs = (
        [item["call_id"] for item in items if item.get("type") == kind]
        for kind in ("function_call", "function_call_output")
    )
    require(calls == outputs, "No tool output found for function call.")


def _chat(request):
    body, effort = request.body, request.body.get("reasoning_effort")
    if _gpt(body, effort):
        require("max_tokens" not in body, "Use 'max_completion_tokens' instead.")
        require(effort != "max", "Unsupported value: the effort 'max'.")
        require(effort == "none" or "tools" not in body, "Function tools with reasoning need /v1/responses.")
    asked = []
    for message in request.turns:
        if message["role"] == "tool":
            require(asked and message["tool_call_id"] == asked.pop(0), "A tool message answers no call.")
            require(isinstance(message["content"], str), "A tool message can hold only text.")
        else:
            require(not asked, "'tool_calls' must be followed by tool messages.")
            asked = [call["id"] for call in message.get("tool_calls", ())]
    require(not asked, "'tool_calls' must be followed by tool messages.")


def _gemini(request):
    body, model = request.body, re.search(r"models/([^:]+)", request.path)[1]
    level = body.get("generationConfig", {}).get("thinkingConfig", {}).get("thinkingLevel", "LOW")
    require(level in GEMINI.get(model, {level}), f"Thinking level {level} is not supported for this model.")
    tools = {kind for tool in body.get("tools", ()) for kind in tool}
    if tools >= {"googleSearch", "functionDeclarations"} and "/projects/" not in request.path:
        require("includeServerSideToolInvocations" in body.get("toolConfig", {}), "Enable tool circulation.")
    asked = 0
    for content in request.turns:
        parts = content["parts"]
        results = sum("functionResponse" in part for part in parts)
        require(results == asked, "The number of function response parts must equal that of the calls.")
        require(results in (0, len(parts)), "Other parts may not share a turn with a function response.")
        calls = [part for part in parts if "functionCall" in part]
        signed = not calls or "thoughtSignature" in calls[0] or model.startswith("gemini-2")
        require(signed, "Function call is missing a thought_signature.")
        asked = len(calls)
    require(not asked, "A function call has no response.")


RULES = {"anthropic": _anthropic, "responses": _responses, "chat": _chat, "gemini": _gemini}
