"""The embedded engine's process, downloads and caches: real llama.cpp, a tiny model and a stand-in Hub."""

import asyncio
import json
import logging
import os
import select
import signal
import socket
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path

import psutil
import pytest
from models.hub import Hub, saved, tiny_model

from midstream import Agent, ContextTooLongError, Midstream, ModelError, UsageError
from midstream._models.local import engine
from midstream._models.local.files import DEFAULT_MODEL

pytestmark = [
    pytest.mark.real,
    pytest.mark.timeout(120),
    pytest.mark.skipif(sys.platform != "linux", reason="it watches processes as Linux does"),
]

LONG_SYSTEM_PROMPT = "Answer with care. " * 40


@pytest.fixture(scope="module")
def files():
    return tiny_model()


@pytest.fixture(scope="module")
def gguf(files, tmp_path_factory):
    from midstream._models.local.convert import convert

    folder = saved(files, tmp_path_factory.mktemp("tiny") / "model")
    convert(folder, folder / "tiny.gguf", lambda *_: None)
    return folder / "tiny.gguf"


@pytest.fixture(autouse=True)
def hub(files, gguf, tmp_path, monkeypatch):
    """Each test has a Hub, caches and engines of its own."""
    quants = {f"tiny-{quant}.gguf": gguf.read_bytes() for quant in ("Q4_K_M", "Q8_0")}
    with Hub({"acme/tiny": files, "acme/tiny-GGUF": quants, DEFAULT_MODEL: files}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("LLAMA_ARG_THREADS", "1")
        for variable in ("HF_HOME", "HF_HUB_CACHE", "XDG_CACHE_HOME", "XDG_CONFIG_HOME"):
            monkeypatch.setenv(variable, str(tmp_path / "cache"))
        monkeypatch.setattr(engine, "_engines", {})
        yield hub
        end_engines()


def end_engines():
    """As the program's end does, so that the next run is a new command's."""
    while engine._engines:
        engine._engines.popitem()[1].close()


def worker():
    (one,) = engine._engines.values()
    return psutil.Process(one.process.pid)


async def answer(name, **options):
    result = await Agent(name, max_tokens=3, **options).run("Hello.")
    assert len(result.text) == 3
    return result


def command(name, limit=":", **env):
    program = Path(sys.executable).with_name("midstream")
    arguments = [program, "complete", "--model", name, "Hello."]
    return subprocess.Popen(
        ["bash", "-c", f'{limit}; exec "$@"', "-", *arguments],
        env=os.environ | {"LLAMA_ARG_CTX_SIZE": "256"} | env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def failure(process):
    _, said = process.communicate()
    assert (process.returncode, "Traceback" in said) == (1, False), said
    return " ".join(said.split())


def cached(tmp_path, pattern):
    return sorted((tmp_path / "cache").rglob(pattern))


async def test_each_wait_is_reported_and_a_second_command_needs_no_hub(hub, caplog):
    caplog.set_level(logging.INFO, "midstream.progress")
    await answer("local:acme/tiny")
    stages = ["Downloading acme/tiny", "Downloading acme/tiny (0.0 GB)", "Converting tiny", "Loading tiny"]
    assert [record.stage for record in caplog.records if record.finished] == [*stages, "Reading the prompt"]
    assert all(
        record.done == record.total for record in caplog.records if record.finished and "GB" in record.stage
    )
    end_engines()
    caplog.clear()
    hub.requests.clear()
    await answer("local:acme/tiny")
    assert ({record.stage for record in caplog.records}, hub.requests) == (
        {"Loading tiny", "Reading the prompt"},
        [],
    )


@pytest.mark.parametrize("served", [True, False])
async def test_the_default_is_its_publishers_gguf_if_the_hub_serves_that(hub, files, gguf, served):
    if served:
        hub.repositories[f"{DEFAULT_MODEL}-GGUF"] = {"smollm2-q4_k_m.gguf": gguf.read_bytes()}
    await answer("local")
    assert set(hub.downloads) == ({"smollm2-q4_k_m.gguf"} if served else set(files))


async def test_a_repository_gives_the_usual_quant_or_the_one_that_is_named(hub):
    await answer("local:acme/tiny-GGUF")
    await answer("local:acme/tiny-GGUF:q8_0")
    assert hub.downloads == ["tiny-Q4_K_M.gguf", "tiny-Q8_0.gguf"]
    with pytest.raises(UsageError, match=r"tiny-Q8_0\.gguf, tiny-Q4_K_M\.gguf"):
        await answer("local:acme/tiny-GGUF:Q2_K")
    with pytest.raises(UsageError, match="no model 'acme/other'"):
        await answer("local:acme/other")


async def test_the_start_of_a_prompt_is_kept_on_disk_without_the_conversation(gguf, tmp_path):
    async def reused():
        usage = (await answer(f"local:{gguf}", system_prompt=LONG_SYSTEM_PROMPT)).usage
        end_engines()
        return usage.cached_input_tokens

    assert await reused() == 0
    assert await reused() > len(LONG_SYSTEM_PROMPT)
    (kept,) = cached(tmp_path, "prompts/*")
    care, hello = (
        b"".join((byte - 33).to_bytes(4, "little") for byte in word) for word in (b"care", b"Hello")
    )
    assert (care in kept.read_bytes(), hello in kept.read_bytes()) == (True, False)
    kept.write_bytes(kept.read_bytes()[:5000])
    assert await reused() == 0
    assert await reused() > len(LONG_SYSTEM_PROMPT)


async def test_a_long_chat_keeps_one_process_and_reuses_what_it_has_read(gguf):
    agent, history, read = Agent(f"local:{gguf}", max_tokens=1), None, 0
    for turn in range(12):
        result = await agent.run(f"Turn {turn}. " * 40, history=history)
        assert result.usage.cached_input_tokens >= read
        history, read = result.history, result.usage.input_tokens


async def test_the_server_is_on_loopback_wants_its_key_and_is_never_reached_by_a_proxy(gguf, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        monkeypatch.delenv("NO_PROXY")
        monkeypatch.delenv("no_proxy", raising=False)
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        await answer(f"local:{gguf}", system_prompt=LONG_SYSTEM_PROMPT)
        assert select.select([proxy], [], [], 0)[0] == []
    (address,) = (one.laddr for one in worker().net_connections() if one.status == "LISTEN")
    assert address.ip == "127.0.0.1"
    for method, path in (("POST", "/v1/chat/completions"), ("GET", "/slots"), ("GET", "/")):
        with closing(HTTPConnection(*address)) as connection:
            connection.request(method, path)
            assert connection.getresponse().status in (401, 404)


async def test_a_cancel_stops_generation_and_keeps_the_model(gguf, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "1000000")
    run = Agent(f"local:{gguf}", max_tokens=900_000).run("Go on.")
    async for event in run:
        if event.type == "text":
            run.cancel()
    first = worker()
    await answer(f"local:{gguf}")  # replies take turns, and the first would have gone on for hours
    assert (run.result.stop_reason, worker()) == ("cancelled", first)


async def test_a_run_that_is_cancelled_during_the_download_leaves_it_to_the_others(hub):
    hub.held.add("tiny-Q4_K_M.gguf")
    leaving, staying = (asyncio.create_task(answer("local:acme/tiny-GGUF")) for _ in range(2))
    await asyncio.to_thread(hub.holding.wait)
    leaving.cancel()
    await asyncio.wait([leaving])
    hub.release.set()
    await staying


async def test_an_engine_that_dies_is_an_error_and_the_next_run_loads_it_again(gguf):
    killed = None
    with pytest.raises(ModelError, match="If memory ran out"):
        async for event in Agent(f"local:{gguf}", max_tokens=16_000).run("Go on."):
            if event.type == "text" and not killed:
                (killed := worker()).kill()
    await answer(f"local:{gguf}")


async def test_a_prompt_past_the_window_is_refused(gguf, monkeypatch):
    monkeypatch.setenv("LLAMA_ARG_CTX_SIZE", "1024")
    assert Midstream().model(f"local:{gguf}").info.context_window == 1024
    with pytest.raises(ContextTooLongError, match="1,024"):
        await Agent(f"local:{gguf}").run("word " * 300)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["Ctrl-C", "kill -9"])
def test_the_engine_ends_with_its_program_and_leaves_no_partial_download(hub, tmp_path, ending):
    hub.held.add("tiny-Q4_K_M.gguf")
    with command("local:acme/tiny-GGUF") as process:
        assert hub.holding.wait(60), process.communicate()
        (child,) = psutil.Process(process.pid).children()
        watch = os.pidfd_open(child.pid)
        process.send_signal(ending)
        process.communicate()
    select.select([watch], [], [])
    os.close(watch)
    assert cached(tmp_path, "*.incomplete") == []


def test_two_first_runs_at_once_download_and_convert_once(hub, tmp_path):
    for process in [command("local:acme/tiny") for _ in range(2)]:
        printed, said = process.communicate()
        assert (bool(printed.strip()), "Loading tiny" in said) == (True, True), said
    assert (hub.downloads.count("model.safetensors"), len(cached(tmp_path, "models/*.gguf"))) == (1, 1)


async def test_a_cut_download_is_an_error_and_the_next_run_is_whole(hub):
    hub.cut.add("model.safetensors")
    with pytest.raises(ModelError, match=r"(?s)Could not download acme/tiny.*run again"):
        await answer("local:acme/tiny")
    hub.cut.clear()
    await answer("local:acme/tiny")


async def test_a_download_that_cannot_fit_is_refused_before_it_starts(hub):
    hub.sizes["tiny-Q4_K_M.gguf"] = 10**15
    with pytest.raises(ModelError, match=r"needs 1,000,000,000 MB .* set HF_HOME"):
        await answer("local:acme/tiny-GGUF")
    assert hub.downloads == []


async def test_a_disk_that_fills_during_the_conversion_leaves_nothing_behind(files, tmp_path):
    name = f"local:{saved(files, tmp_path / 'model')}"
    assert "disk has room" in failure(command(name, "ulimit -f 1500"))
    assert [path.suffix for path in cached(tmp_path, "models/*")] == [".lock"]
    await answer(name)


@pytest.mark.parametrize("damage", [lambda data: data[:-500], lambda data: b"<html>"], ids=["cut", "a page"])
async def test_a_damaged_file_is_named_and_is_not_touched(gguf, tmp_path, damage):
    path = tmp_path / "bad.gguf"
    path.write_bytes(damage(gguf.read_bytes()))
    with pytest.raises(ModelError, match=r"(?s)bad\.gguf.*damaged or incomplete"):
        await answer(f"local:{path}")
    assert path.exists()


@pytest.mark.parametrize("name", ["local:acme/tiny", "local:acme/tiny-GGUF"])
async def test_a_damaged_file_in_a_cache_is_replaced_by_the_next_run(tmp_path, name):
    await answer(name)
    end_engines()
    os.truncate(*cached(tmp_path, "*.gguf"), 1000)
    with pytest.raises(ModelError, match="has been removed"):
        await answer(name)
    await answer(name)


async def test_damaged_safetensors_are_named(files, tmp_path):
    folder = saved(files | {"model.safetensors": files["model.safetensors"][:-500]}, tmp_path / "model")
    with pytest.raises(ModelError, match="files are whole"):
        await answer(f"local:{folder}")


def test_too_little_memory_names_the_fix(tmp_path):
    name = f"local:{saved(tiny_model(window=50_000_000), tmp_path / 'model')}"
    said = failure(command(name, "ulimit -v 3000000", LLAMA_ARG_CTX_SIZE="50000000"))
    assert "smaller window with LLAMA_ARG_CTX_SIZE" in said


def test_a_processor_that_the_wheel_does_not_support_is_named(gguf, tmp_path):
    (tmp_path / "xllamacpp.py").write_text("import signal; signal.raise_signal(signal.SIGILL)", "utf-8")
    assert "processor lacks" in failure(command(f"local:{gguf}", "ulimit -c 0", PYTHONPATH=str(tmp_path)))


@pytest.mark.parametrize("change", [{"model_type": "qwen3"}, {"rope_scaling": {"rope_type": "linear"}}])
async def test_other_safetensors_are_refused_before_their_download(hub, files, tmp_path, change):
    other = files | {"config.json": json.dumps(json.loads(files["config.json"]) | change).encode()}
    hub.repositories["acme/other"] = other
    for name in ("acme/other", "acme/other", saved(other, tmp_path / "model")):
        with pytest.raises(UsageError, match="Name a GGUF build"):
            await answer(f"local:{name}")
    assert hub.downloads == ["config.json"]


async def test_a_folder_with_no_model_says_what_it_lacks(tmp_path):
    with pytest.raises(UsageError, match=r"holds no model: it has no config\.json"):
        await answer(f"local:{tmp_path}")


def test_a_hub_that_cannot_be_reached_is_named():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        said = failure(command("local", HF_ENDPOINT=f"http://127.0.0.1:{closed.getsockname()[1]}"))
    assert f"Could not download {DEFAULT_MODEL}:" in said
