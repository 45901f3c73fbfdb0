"""Every Python example in the manual runs, and every link leads somewhere."""

import re
import runpy
from pathlib import Path

import pytest
from support.obliging import obliging
from support.server import Server

import midstream

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples():
    for page in PAGES:
        blocks = re.findall(
            r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
        )
        for number, code in enumerate(blocks, 1):
            marks = [pytest.mark.real, pytest.mark.timeout(900)] if re.search(r'"local[":]', code) else []
            yield pytest.param(code, id=f"{page.stem}-{number}", marks=marks)


@pytest.mark.parametrize("code", list(examples()))
def test_an_example_runs(code, tmp_path, monkeypatch, capsys):
    script = tmp_path / "example.py"
    script.write_text(
        code.replace('"local"', '"local:HuggingFaceTB/SmolLM2-360M-Instruct"'), encoding="utf-8"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("builtins.input", lambda prompt="": "y")
    with Server(obliging) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        runpy.run_path(str(script), run_name="__main__")
    printed = capsys.readouterr().out
    for promised in re.findall(r"# prints: (.*)", code):
        assert promised in printed


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target in re.findall(r'(?:\]\(|<img src=")(?!https?:)([^)"]+)', page.read_text(encoding="utf-8")):
        name, _, anchor = target.partition("#")
        path = page.parent / name if name else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], target


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "reference.md").read_text(encoding="utf-8")
    assert [name for name in midstream.__all__ if not re.search(rf"`@?{name}\b", reference)] == []


def test_the_readme_links_to_every_page():
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert [page.name for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in readme] == []
