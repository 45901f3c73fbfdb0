"""Who a server answers, and what it tells them of an exception."""

import pytest
from support.runs import call, scripted

from midstream import GadgetError, UsageError
from midstream.integrations._serving import Caller, HideExceptions, Refusal, check_authenticate, identify


def request(peer="127.0.0.1", host="localhost:8000", header="accept", version="1.1"):
    headers = [(header.encode(), b"x"), *([(b"host", host.encode())] if host else [])]
    return {"client": peer and (peer, 50000), "headers": headers, "http_version": version}


@pytest.mark.parametrize(
    "scope",
    [
        request(),
        request("::1", "[::1]:80"),
        request("::ffff:127.0.0.1", "127.0.0.1"),
        request(host="LOCALHOST"),
        request("testclient", "testserver"),
        {"headers": []},  # a call in this process
    ],
)
async def test_this_machine_is_answered(scope):
    assert await identify(scope, None) == Caller("")


@pytest.mark.parametrize(
    "scope",
    [
        *(request(peer) for peer in ("192.0.2.7", "::ffff:192.0.2.7", None)),
        *(
            request(host=host)
            for host in ("shop.example", "localhost.example", "127.0.0.1.example", "[", None)
        ),
        *(request(header=name) for name in ("forwarded", "via", "X-Forwarded-For", "x-real-ip", "host")),
        request(header="cf-connecting-ip"),
        request(version="1.0"),
        request("testclient", header="x-forwarded-for"),
    ],
)
async def test_others_are_answered_only_when_the_program_says_so(scope):
    with pytest.raises(Refusal, match='authenticate="anyone"') as refusal:
        await identify(scope, None)
    assert refusal.value.status == 403
    assert await identify(scope, "anyone") == Caller("")
    assert await identify(scope, lambda scope: Caller("ada")) == Caller("ada")


async def test_only_a_caller_or_the_exact_word_lets_anyone_in():
    with pytest.raises(Refusal, match="Sign in"):
        await identify(request(), lambda scope: None)
    with pytest.raises(UsageError, match="a Caller or None"):
        await identify(request(), lambda scope: False)
    for wrong in (False, True, "", "a-token"):
        with pytest.raises(UsageError, match=r'or "anyone"; got (bool|str)\.$'):
            check_authenticate(wrong)


async def test_an_exception_goes_to_the_log_and_a_gadget_error_to_the_model(caplog):
    def crash():
        raise OSError("db://shop:made-up@db")

    def refuse():
        raise GadgetError("No such order.")

    agent = scripted(
        [call("crash"), call("refuse")],
        "Sorry.",
        gadgets=[crash, refuse],
        hooks=[HideExceptions()],
        native=True,
    )
    await agent.run("Go")
    told = [result.text for result in agent.model.requests[1].messages[-1].parts]
    assert told == ["Something went wrong. The server's log has the cause.", "No such order."]
    assert "made-up" in caplog.text
