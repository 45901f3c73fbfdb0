"""`midstream check`: what works with a model, as a table or as JSON."""

import json
import shutil
import textwrap
from collections.abc import Mapping
from typing import Any

from midstream import Agent, model_catalog
from midstream._cli.check.probes import Finding, Probes
from midstream._cli.process.lifecycle import Code
from midstream._cli.settings import load_settings
from midstream._cli.text import visible


async def check(flags: Mapping[str, Any]) -> Code:
    settings = load_settings(flags)
    client = (await settings.connected_agent(None, max_retries=1)).client
    options: dict[str, Any] = {"protocol": settings.protocol or "auto", "client": client}
    model = settings.model or model_catalog().default
    findings: list[Finding] = []
    async for finding in Probes(Agent(model, **options)).findings():
        if not flags["as_json"]:
            print(*([] if findings else [visible(f"{model}\n")]), _row(finding), sep="\n", flush=True)
        findings.append(finding)
    works = all(finding.status != "fail" for finding in findings)
    if flags["as_json"]:
        print(json.dumps({"model": model, "ok": works, "checks": [one._asdict() for one in findings]}))
    return Code.DONE if works else Code.FAILED


def _row(finding: Finding) -> str:
    start = f"{finding.name:<16}{finding.status:<6}"
    width = max(30, shutil.get_terminal_size((1000, 0)).columns - len(start))
    texts = [finding.detail, f"Fix: {finding.fix}"] if finding.fix else [finding.detail]
    lines = [line for text in texts for line in textwrap.wrap(visible(text), width, break_on_hyphens=False)]
    return start + f"\n{' ' * len(start)}".join(lines)
