"""What a model is told of the calls that a script or a sub-agent made."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from pydantic_core import to_json

from midstream._core.excerpts import shorten
from midstream._core.messages import GadgetResult
from midstream._engine.state.records import CallRecord

_SHOWN_OF_VALUE = 300
# In a longer list each call is brief, and the failures and the counts come last, which a cut result keeps.
_SHORT_LIST = 30
_SHOWN_IN_LONG_LIST = 100


def account_of(parent: CallRecord) -> str:
    """Every call that had effects or failed. Reads that succeeded are only counted."""
    listed: list[GadgetResult] = []
    reads = Counter[str]()
    for child in parent.children.values():
        effects = {result.invocation_id: result for result in child.effects}
        for id, record in child.step.calls.items() if child.step else ():
            if result := record.json_result if child.script else record.result:
                if effects.pop(id, None) or result.status != "ok":
                    listed.append(result)
                elif not record.children:
                    reads[result.gadget_name] += 1
        listed[:0] = effects.values()
    if not (listed or reads):
        return ""
    counted = (f"- {name}: {count} ok" for name, count in reads.items())
    return "\n".join(["Its calls, whose effects stand:", *listing(listed), *counted])


def listing(results: list[GadgetResult]) -> list[str]:
    shown, totals = _SHOWN_OF_VALUE, []
    if len(results) > _SHORT_LIST:
        shown, results = _SHOWN_IN_LONG_LIST, sorted(results, key=lambda result: result.status != "ok")
        counts = Counter(f"{result.gadget_name} {result.status}" for result in results)
        totals = [f"In all, {len(results)} calls: {', '.join(f'{n} {what}' for what, n in counts.items())}."]
    lines = []
    for result in results:
        arguments = shorten(to_json(result.parameters).decode(), shown)
        lines.append(f"- {result.gadget_name} {arguments} {result.status}: {shorten(result.text, shown)}")
    return lines + totals


def all_outcomes_known(parent: CallRecord) -> bool:
    return all(
        effect.status != "interrupted" for child in parent.children.values() for effect in child.effects
    )


def with_account(result: GadgetResult, record: CallRecord) -> GadgetResult:
    account = account_of(record)
    return result.with_text(f"{result.text}\n{account}") if account else result


def with_edit_noted(result: GadgetResult) -> GadgetResult:
    note = f"[The user changed this call's parameters to {to_json(result.parameters).decode()}]"
    return replace(result.with_text(f"{note}\n{result.text}"), memo=result.memo)


def abridged(result: GadgetResult) -> GadgetResult:
    """As much of a result as an account shows."""
    if len(result.text) <= _SHOWN_OF_VALUE and not result.attachments:
        return result
    return replace(result.with_text(shorten(result.text, _SHOWN_OF_VALUE)), attachments=())
