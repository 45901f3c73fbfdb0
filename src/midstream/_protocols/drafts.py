"""Some templates put the opening tag of reasoning in the prompt. A block may then be a mere draft."""

import re
from weakref import WeakValueDictionary

from midstream._core.model import ModelInfo

_OPENED_BY_TEMPLATE = r"deepseek-r1|qwq|thinking|qwen3\.[5-9]|minimax-m2|glm-(4\.7|5)"
_NEVER_IN_TEXT = r"(^|[/.:])(claude-|gpt-[4-9]|gemini-|o[134]\b)"

# What replies have shown, by the id of a model's info: one name can be another model at another server.
_seen_without = WeakValueDictionary[int, ModelInfo]()
_seen_with = WeakValueDictionary[int, ModelInfo]()


def cannot_draft(model: ModelInfo) -> bool:
    """Whether the model's maker keeps reasoning apart from the text."""
    return re.search(_NEVER_IN_TEXT, model.like or model.name, re.IGNORECASE) is not None


def must_wait(model: ModelInfo, *, after_prose: bool) -> bool:
    """Whether a block that no sign of reasoning has preceded must wait for the reply's end."""
    if id(model) in _seen_with or re.search(_OPENED_BY_TEMPLATE, model.like or model.name, re.IGNORECASE):
        return True
    # The user's own class and the embedded engine give reasoning as such.
    is_known = id(model) in _seen_without or model.provider in ("custom", "local") or cannot_draft(model)
    return after_prose and not is_known


def learn(model: ModelInfo, *, began_in_reasoning: bool) -> None:
    (_seen_with if began_in_reasoning else _seen_without)[id(model)] = model
