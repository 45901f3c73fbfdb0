"""Pictures are fitted to a provider's limits, and media that it refuses never end a conversation."""

import base64
import io
import random
import re
import threading

import PIL.Image
import pytest
from models.harness import KEY
from support.server import MODELS, WIRES, Call, HttpError, RawReply, Server
from support.wires import sse

from midstream import Agent, Document, Image, Midstream
from midstream._models import pictures


def encoded(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def picture(width, height=8, kind="PNG", mode="RGB", **options):
    return Image.from_bytes(encoded(PIL.Image.new(mode, (width, height)), kind, **options))


def seen(request):
    found = re.findall(r"^(?:data:.*,)?((?:iVBOR|/9j/|R0lG|UklG).*)$", request.text, re.MULTILINE)
    return [PIL.Image.open(io.BytesIO(base64.b64decode(data))) for data in found]


def widths(request):
    return [one.width for one in seen(request)]


def agent_on(server, model, **options):
    return Agent(MODELS.get(model, model), client=Midstream(base_url=server.url, api_key=KEY), **options)


async def sent(model, *media):
    with Server(["Hi"]) as server:
        await agent_on(server, model).run(["Look.", *media])
    return server.requests[0]


@pytest.mark.parametrize("model", ["anthropic", "openrouter:anthropic/claude-opus-5.5"])
@pytest.mark.parametrize(
    ("kind", "mode"), [("PNG", "P"), ("PNG", "I;16"), ("PNG", "LA"), ("JPEG", "CMYK"), ("WEBP", "RGBA")]
)
async def test_a_side_over_claudes_limit_is_scaled_down(model, kind, mode):
    (one,) = seen(await sent(model, picture(100, 10_000, kind, mode)))
    assert one.size == (80, 8_000)


async def test_a_picture_within_the_limits_is_sent_as_it_is_under_its_true_type():
    jpeg = picture(8_000, kind="JPEG")
    request = await sent("anthropic", Image(jpeg.url.replace("image/jpeg", "image/png")))
    source = request.turns[0]["content"][1]["source"]
    assert f"data:{source['media_type']};base64,{source['data']}" == jpeg.url


async def test_a_photograph_stays_upright():
    exif = PIL.Image.Exif()
    exif[274] = 6  # turned by a quarter
    assert seen(await sent("anthropic", picture(10_000, 100, "JPEG", exif=exif)))[0].size == (80, 8_000)


async def test_a_picture_of_too_many_bytes_is_compressed():
    noise = PIL.Image.frombytes("RGBA", (900, 900), random.Random(0).randbytes(4 * 900 * 900))
    request = await sent("groq:llama-4-scout", Image.from_bytes(encoded(noise, compress_level=0)))
    assert (len(request.raw) < 4_000_000, widths(request)) == (True, [900])


async def test_gemini_gets_no_gif():
    assert [one.format for one in seen(await sent("gemini", picture(8, kind="GIF")))] == ["PNG"]


@pytest.mark.parametrize(("count", "width"), [(20, 3_000), (21, 2_000)])
async def test_claude_gets_smaller_pictures_when_they_are_many(count, width):
    assert widths(await sent("anthropic", *[picture(3_000)] * count)) == [width] * count


async def test_the_oldest_pictures_make_way_when_there_are_too_many():
    request = await sent("groq:llama-4-scout", *map(picture, range(1, 8)))
    assert (widths(request), request.text.count("has no room for it")) == ([3, 4, 5, 6, 7], 2)


@pytest.mark.parametrize("protocol", ["native", "blocks"])
async def test_a_picture_is_fitted_once_off_the_loop_and_the_history_keeps_it_whole(protocol, monkeypatch):
    threads, fitted, tall = [], pictures.fitted, picture(9_000)
    monkeypatch.setattr(
        pictures, "fitted", lambda *given: threads.append(threading.get_ident()) or fitted(*given)
    )
    with Server(lambda request: "Hi") as server:
        agent = agent_on(server, "anthropic", protocol=protocol)
        result = await agent.run("Again.", history=(await agent.run([tall])).history)
    assert [widths(request) for request in server.requests] == [[8_000]] * 2
    assert (len(threads), threading.get_ident() in threads) == (1, False)
    assert tall.url in result.history.to_json()


REFUSALS = {
    "no words": HttpError(400, "Ungültige Anfrage"),
    "too large": HttpError(413, "<title>413</title>"),
    "a policy": HttpError(403, {"error": {"message": "Your input was flagged."}}),
    "like an overflow": HttpError(422, {"error": {"message": "The image exceeds the context length."}}),
    "in the stream": RawReply(sse({"type": "error", "error": {"type": "invalid_request_error"}})),
    "a crash": HttpError(500, headers={"retry-after-ms": "1"}),
}


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize("refusal", REFUSALS)
async def test_only_the_picture_that_is_refused_is_left_out_whatever_the_words(wire, refusal, caplog):
    async def look() -> list[Image]:
        """Looks."""
        return [picture(2), picture(13), picture(3)]

    def provider(request):
        if 13 in widths(request):
            return REFUSALS[refusal]
        return Call("look", {}) if request.number == 0 else "Hi"

    with Server(provider) as server:
        agent = agent_on(server, wire, gadgets=[look])
        result = await agent.run(["Look.", picture(1)])
        asked = len(server.requests)
        assert (await agent.run("Again.", history=result.history)).text == result.text == "Hi"
    last = server.requests[-1]
    assert (widths(last), last.text.count("the provider refused it")) == ([1, 2, 3], 1)
    assert len(server.requests) == asked + 1 or refusal == "a crash"
    assert "left out, and the model is told so" in caplog.text


async def test_a_server_that_takes_one_picture_gets_the_newest():
    with Server(lambda request: HttpError(400) if len(seen(request)) > 1 else "Hi") as server:
        agent, history = agent_on(server, "openai:m"), None
        for width in (1, 2, 3):
            history = (await agent.run([picture(width)], history=history)).history
            assert widths(server.requests[-1]) == [width]


async def test_a_refused_pdf_is_named_in_words():
    with Server(lambda request: HttpError(400) if "JVBER" in request.text else "Hi") as server:
        await agent_on(server, "anthropic").run([Document.from_bytes(b"%PDF-1.7", "bill.pdf")])
    assert "The PDF bill.pdf was attached here" in server.requests[-1].text


@pytest.mark.parametrize("status", [429, 500, 503])
async def test_a_passing_failure_costs_no_picture(status):
    with Server([HttpError(status, headers={"retry-after-ms": "1"})] * 2 + ["Hi"]) as server:
        await agent_on(server, "chat").run([picture(1)])
    assert [widths(request) for request in server.requests] == [[1]] * 3
