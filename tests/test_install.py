"""Each way to install gives a program that does its job outside the checkout."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from models.hub import Hub, tiny_model
from support.server import Call, Server

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]

ROOT = Path(__file__).parents[1]
UV = [sys.executable, "-m", "uv", "--quiet"]
INTEGRATIONS = {"mcp": "mcp", "otel": "otel", "ag_ui": "ag-ui", "temporal": "temporal"}
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
EXTRAS = ",".join(PROJECT["optional-dependencies"])
TEST_TOOLS = ["pytest", "pytest-asyncio", "pytest-timeout", "hypothesis", "psutil"]
TEST_TOOLS += ["opentelemetry-sdk", "starlette", "uvicorn"]  # the manual's examples import these


def run(*argv, cwd=None, env=(), check=True):
    done = subprocess.run(
        argv,
        cwd=cwd,
        env={name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")} | dict(env),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository of the working tree's package, so that what is not yet committed is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Start"]):
        run("git", "-c", "user.name=test", "-c", "user.email=test@example.com", *words, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(*UV, "build", "--out-dir", folder, repository)
    return next(folder.glob("*.whl"))


@pytest.mark.parametrize("extras", ["", f"[{EXTRAS}]"], ids=["plain", "extras"])
@pytest.mark.parametrize("way", ["wheel", "git", "tool"])
def test_an_install_does_the_main_job(way, extras, repository, wheel, tmp_path):
    home = tmp_path / "midstream"
    if way == "tool":
        places = {"UV_TOOL_DIR": str(tmp_path), "UV_TOOL_BIN_DIR": str(tmp_path / "bin")}
        run(*UV, "tool", "install", "--python", sys.executable, f".{extras}", cwd=repository, env=places)
    else:
        source = wheel.as_uri() if way == "wheel" else f"git+{repository.as_uri()}"
        run(*UV, "venv", "--python", sys.executable, home)
        run(*UV, "pip", "install", "--python", home, f"midstream{extras} @ {source}")
    check_the_main_job(home, extras, tmp_path)


def test_the_lowest_direct_versions_work(wheel, tmp_path):
    """The floors in pyproject.toml run the main job, the manual, file reads and a download."""
    home, floors = tmp_path / "midstream", tmp_path / "floors.txt"
    lowest = ["--resolution", "lowest-direct", "--all-extras", "--no-deps", "--python", sys.executable]
    run(*UV, "pip", "compile", "pyproject.toml", *lowest, "--output-file", floors, cwd=ROOT)
    run(*UV, "venv", "--python", sys.executable, home)
    package = f"midstream[{EXTRAS}] @ {wheel.as_uri()}"
    run(*UV, "pip", "install", "--python", home, "--constraint", floors, package, *TEST_TOOLS)
    check_the_main_job(home, EXTRAS, tmp_path)

    python = home / "bin" / "python"
    # Old versions may warn of their own deprecations.
    pytest_options = ["-q", "-m", "not real", "-p", "no:cacheprovider", "-o", "filterwarnings="]
    tests = ["tests/test_docs.py::test_an_example_runs", "tests/gadgets/test_files.py"]
    run(python, "-m", "pytest", *pytest_options, *tests, cwd=ROOT)

    with Hub({"acme/tiny": tiny_model()}) as hub:
        env = dict.fromkeys(("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME"), str(tmp_path / "cache"))
        env |= {"HF_ENDPOINT": hub.url, "NO_PROXY": "127.0.0.1"}
        code = (
            "import midstream; print(midstream.Agent('local:acme/tiny', max_tokens=3).run('Hi').wait().text)"
        )
        assert len(run(python, "-c", code, env=env).stdout.strip()) == 3


def check_the_main_job(home, extras, tmp_path):
    program, python = home / "bin" / "midstream", home / "bin" / "python"
    work = tmp_path / "work"
    work.mkdir()
    (work / "note.txt").write_text("The code is 4471.", encoding="utf-8")

    script = [Call("ReadFile", {"file_path": "note.txt"}), "It is 4471."]
    with Server(script) as server:
        env = {**server.env, "XDG_DATA_HOME": str(tmp_path), "XDG_CONFIG_HOME": str(tmp_path)}
        assert run(program, "agent", "What is the code?", cwd=work, env=env).stdout == "It is 4471.\n"
    assert "The code is 4471." in server.requests[1].results[0]

    assert any(home.glob("lib/*/site-packages/midstream/py.typed"))
    for module, extra in INTEGRATIONS.items():
        imported = run(python, "-c", f"import midstream.integrations.{module}", cwd=work, check=bool(extras))
        assert extras or f'pip install ".[{extra}]"' in imported.stderr
    if extras:
        listed = run(program, "models", cwd=work, env={"XDG_CONFIG_HOME": str(tmp_path)}).stdout
        assert listed.split()[:2] == ["Default", "local"]
    else:
        refused = run(
            program, "agent", "Hello", cwd=work, env={"XDG_CONFIG_HOME": str(tmp_path)}, check=False
        )
        assert 'pip install ".[local]"' in refused.stderr
        assert "Traceback" not in refused.stderr
