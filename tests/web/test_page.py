"""The page, in Chromium, before the real command and a scripted provider."""

import io
import json
import re
import signal
from base64 import b64encode

import pytest
from cli.program import eventually, is_running
from PIL import Image
from support.server import Arguments, Call, Drop, Gate, HttpError, Server, Thinking, Tokens
from support.shared import missing
from web.serving import Web, find_chromium, launch_chromium

try:
    from playwright.sync_api import expect, sync_playwright
except ImportError:
    missing("playwright is not installed")

pytestmark = [pytest.mark.real, pytest.mark.timeout(120)]

EDIT = {"file_path": "a.py", "search": "floor", "replace": "ceil"}
NESTED = """
from midstream import Agent, Gadget, gadget
from midstream.testing import ScriptedModel

@gadget
def double(n: int) -> int:
    "Double a number."
    return 2 * n

@gadget(needs_approval=True)
def pay(amount: int) -> None:
    "Pay."

model = ScriptedModel([ScriptedModel.call("pay", {"amount": 30}), "Paid."])
clerk = Agent(model, gadgets=[pay]).as_gadget(name="clerk", description="Pays.")
locate = Gadget(name="locate", description="Say where the user is.", schema={"type": "object"})
agent = Agent(gadgets=[double, clerk, locate], scripts=True)
"""


@pytest.fixture(scope="module")
def browser():
    if not find_chromium():
        missing("Chromium is not installed")
    expect.set_options(timeout=20_000)
    with sync_playwright() as playwright:
        yield launch_chromium(playwright)


@pytest.fixture
def tabs(browser):
    """Opens tabs of one profile. An exception, or a breach of the page's policy, fails the test."""
    context, faults = browser.new_context(permissions=["clipboard-read", "clipboard-write"]), []
    context.on("weberror", lambda error: faults.append(error.error))
    context.on(
        "console",
        lambda line: re.search("Security Policy|Trusted|Cannot read", line.text) and faults.append(line.text),
    )

    def open_tab(url):
        page = context.new_page()
        page.goto(url)
        return page

    yield open_tab
    context.close()
    assert not faults


@pytest.fixture
def start(program, tabs):
    def start(replies, *arguments):
        program.serve(*replies)
        program.web = Web(program, "--model", "openai-chat:gpt-4o", *arguments)
        return tabs(program.web.link)

    return start


def box(page):
    return page.get_by_role("textbox", name="Message")


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def say(page, text):
    box(page).fill(text)
    box(page).press("Enter")


def replies(page):
    return page.locator(".turn > .markdown")


def ended(page):
    expect(button(page, "Ask again")).to_be_visible()


def counting(name):
    """A command that adds a line to a file each time that it runs."""
    return Call("RunCommand", {"argv": ["sh", "-c", f"echo ran >> {name}"]})


def test_a_reply_streams_and_its_call_is_drawn_inside_the_writing(program, start):
    arguments, writing = Gate(), Gate()
    command = Call("RunCommand", {"argv": ["sh", "-c", "echo working; until [ -e go ]; do sleep 0.05; done"]})
    file = Call("WriteFile", '{"file_path": "a.txt", "content": "one\\ntw')
    first = [Thinking("Hm."), "I will **look**.", command, file, arguments, Arguments('o"}'), writing]
    last = ["| a | b |\n|-|-:|\n| 1 | 2 |\n\n```python\nreturn 1\n```", Tokens(input=1000, output=100)]
    page = start([[*first, Tokens(input=1000, output=100)], last], "--yes")
    say(page, "Go")

    expect(page.locator(".markdown strong")).to_have_text("look")
    expect(page.locator(".call.writing .string")).to_have_text(["a.txt", "one\ntw"])
    expect(page.locator(".call.running .progress")).to_have_text("working")
    expect(page.locator(".timeline figcaption")).to_contain_text("while the model was still writing")
    arguments.open()
    expect(page.locator(".call.waiting")).to_contain_text("WriteFile")
    expect(page.locator(".lane")).to_have_count(2)  # a call that waits its turn has no bar
    (program.folder / "go").touch()
    expect(page.locator(".call.ok")).to_have_count(2)
    writing.open()
    ended(page)

    for _ in ("as it was streamed", "as it was stored"):
        expect(page.locator(".lane.ok")).to_have_count(2)
        model, call = (page.locator(f".lane.{kind} .bar").first.bounding_box() for kind in ("model", "ok"))
        assert model["x"] <= call["x"] < call["x"] + call["width"] <= model["x"] + model["width"] + 1
        expect(page.locator("td.right")).to_have_text("2")
        expect(page.locator(".hljs-keyword")).to_have_text("return")
        expect(page.locator(".turn footer")).to_contain_text("2,200 tokens")
        expect(page.locator(".cost, .total")).to_have_text(["$0.0070"] * 2)
        page.reload()
    assert "token" not in page.url
    button(page, "Copy code").click()
    assert page.evaluate("navigator.clipboard.readText()") == "return 1\n"


def test_diffs_and_a_question_are_answered_by_keyboard(program, start):
    source = program.folder / "a.py"
    source.write_text("x = floor(1)\n")
    new_file = Call("WriteFile", {"file_path": "b.py", "content": "ok \u202e<b>\n"})
    question = Call("AskUser", {"question": "Which *name*?"})
    page = start([[Call("EditFile", EDIT), new_file], question, "Done."])
    expect(box(page)).to_be_focused()
    page.keyboard.type("Fix it\n")

    expect(page.locator(".diff .removed")).to_have_text("-x = floor(1)")
    expect(page.locator(".diff .added")).to_have_text(["+x = ceil(1)", r"+ok \u{202e}<b>"])
    expect(page.locator(".request").first).to_be_focused()
    page.keyboard.press("Enter")
    expect(button(page, "Approve")).to_have_count(2)
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(page.locator(".request").last).to_be_focused()
    assert source.read_text() == "x = floor(1)\n"
    for _ in ("Approve", "Deny", "the reason"):
        page.keyboard.press("Tab")
    page.keyboard.type("No new files\n")

    expect(page.get_by_role("region", name="Question").locator("em")).to_have_text("name")
    page.keyboard.type("total\n")
    ended(page)
    assert source.read_text() == "x = ceil(1)\n"
    assert not (program.folder / "b.py").exists()
    _, denial, answer = program.server.requests[-1].results
    assert ("No new files" in denial, answer) == (True, "total")


def test_two_edits_of_one_file_are_approved_at_once_and_a_message_denies(program, start):
    source = program.folder / "a.py"
    source.write_text("floor\nmin\n")
    edits = [Call("EditFile", EDIT), Call("EditFile", EDIT | {"search": "min", "replace": "max"})]
    page = start([edits, counting("log"), "As you say."])
    say(page, "Fix it")
    button(page, "Approve all 2").click()
    expect(page.locator(".proposal", has_text="echo ran")).to_be_visible()
    assert source.read_text() == "ceil\nmax\n"
    say(page, "Run nothing")
    expect(replies(page)).to_have_text(["As you say."])
    assert not (program.folder / "log").exists()


def test_a_run_is_steered_and_then_stopped(program, start):
    gate, (argv, pid_of_command) = Gate(), program.sleeper()
    page = start([["First.", gate], ["Second.", Call("RunCommand", {"argv": argv})]], "--yes")
    say(page, "Go")
    expect(replies(page)).to_have_text(["First."])
    with page.expect_response(lambda response: response.status == 202):
        say(page, "Use tabs")
    expect(page.locator(".user.queued")).to_contain_text("Use tabs")
    gate.open()
    expect(replies(page)).to_have_text(["First.", "Second."])
    expect(page.locator(".user:not(.queued) p")).to_have_text(["Go", "Use tabs"])
    assert "Use tabs" in program.server.requests[1].text

    pid = pid_of_command()
    with page.expect_response(lambda response: response.status == 202):
        say(page, "Too late")
    page.keyboard.press("Escape")
    expect(page.locator(".ending")).to_have_text("Stopped.")
    eventually(lambda: not is_running(pid))
    page.wait_for_function("() => (document.body.innerText + message.value).split('Too late').length === 2")


def test_a_run_is_stopped_the_moment_it_is_sent(start):
    page = start([["Never ending", Gate()]])
    box(page).fill("Go")
    page.evaluate("""() => {
        message.form.requestSubmit();
        document.body.dispatchEvent(new KeyboardEvent("keydown", { key: "Escape", bubbles: true }));
    }""")
    expect(page.locator(".ending")).to_have_text("Stopped.")


def test_a_reload_in_mid_reply_loses_and_repeats_nothing(program, start):
    gate = Gate()
    page = start(
        [["Before. ", counting("first"), "Middle", gate, " after.", counting("second")], "End."], "--yes"
    )
    say(page, "Go")
    expect(page.locator(".call.ok")).to_have_count(1)
    box(page).fill("half a thought")
    page.reload()
    expect(replies(page)).to_have_text(["Before.", "Middle"])
    expect(box(page)).to_have_value("half a thought")
    gate.open()
    expect(replies(page)).to_have_text(["Before.", "Middle after.", "End."])
    ended(page)
    assert [(program.folder / name).read_text() for name in ("first", "second")] == ["ran\n"] * 2
    assert len(program.server.requests) == 2


def test_two_tabs_follow_approve_and_delete_one_chat(program, start, tabs):
    gate = Gate()
    one = start([["Wait", gate, " for it.", counting("log")], "Done.", "Again."])
    say(one, "Shared")
    two = tabs(f"http://{program.web.host}/")
    two.get_by_role("link", name="Shared").click()
    expect(replies(two)).to_have_text(["Wait"])
    gate.open()
    expect(button(one, "Approve")).to_be_visible()
    button(two, "Approve").click()
    expect(replies(one)).to_have_text(["Wait for it.", "Done."])
    expect(button(one, "Approve")).to_have_count(0)
    ended(one)
    say(one, "More")
    expect(replies(two)).to_have_text(["Wait for it.", "Done.", "Again."])
    assert (program.folder / "log").read_text() == "ran\n"

    two.once("dialog", lambda dialog: dialog.accept())
    button(two, "Delete Shared").press("Enter")
    for page in (one, two):
        expect(page.locator(".chats li, .turn")).to_have_count(0)


def test_a_run_goes_on_behind_another_chat_and_waits_behind_a_closed_tab(program, start, tabs):
    first, second = Gate(), Gate()
    page = start([["One.", first, counting("a")], ["Two.", second, counting("b")], "End."], "--yes")
    say(page, "Long")
    expect(replies(page)).to_have_text(["One."])
    address = page.url
    page.keyboard.press("Control+Shift+O")
    expect(page.locator(".welcome")).to_be_visible()
    first.open()
    second.reached.wait()
    page.close()

    page = tabs(f"http://{program.web.host}/")
    expect(page.get_by_title("Running")).to_be_visible()
    second.open()
    expect(page.get_by_title("Interrupted")).to_be_visible()
    page.goto(address)
    expect(button(page, "Continue")).to_be_visible()
    assert not (program.folder / "b").exists()
    button(page, "Continue").click()
    expect(replies(page)).to_have_text(["One.", "Two.", "End."])
    assert (program.folder / "b").read_text() == "ran\n"


def test_a_sixth_reply_is_refused_so_that_stop_still_works(start):
    page = start([["Working", Gate()] for _ in range(6)])
    for number in range(6):
        page.get_by_role("link", name="New chat").click()
        expect(page.locator(".welcome")).to_be_visible()
        say(page, f"Chat {number}")
        expect(replies(page) if number < 5 else page.get_by_role("alert")).to_have_count(1)
    expect(box(page)).to_have_value("Chat 5")
    page.get_by_role("link", name="Chat 0").click()
    button(page, "Stop").click()
    expect(page.locator(".ending")).to_have_text("Stopped.")


def test_the_page_outlives_a_server_that_is_killed(program, start, tabs):
    page = start([counting("log"), ["Half", Gate()], "Whole.", "Later."], "--yes")
    say(page, "Go")
    expect(replies(page)).to_have_text(["Half"])
    program.web.stop(signal.SIGKILL)
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")

    web = Web(program, "--model", "openai-chat:gpt-4o", "--yes")
    expect(replies(page).last).to_have_text("Whole.")
    ended(page)
    expect(page.get_by_role("alert")).to_have_count(0)
    assert (program.folder / "log").read_text() == "ran\n"

    web.stop(signal.SIGINT)
    say(page, "Are you there?")
    expect(box(page)).to_have_value("Are you there?")
    web = Web(program, "--model", "openai-chat:gpt-4o")
    expect(page.get_by_role("alert")).to_contain_text("Open the link")
    tabs(web.link)
    expect(page.get_by_role("alert")).to_have_count(0)
    box(page).press("Enter")
    expect(replies(page).last).to_have_text("Later.")


def test_text_stays_text_and_nothing_is_loaded_from_elsewhere(program, start):
    with Server() as elsewhere:
        markup = f'<img src="{elsewhere.root}/a" onerror="document.title=1"><script>document.title=1</script>'
        (program.folder / "page.html").write_text(markup)
        links = f"![logo]({elsewhere.root}/b) ![](icon.svg) [one](javascript:alert(1)) [two](/agent) setup.py"
        reply = f"{markup}\n\n{links}\n\n```html\n{markup}\n```\n\n{'> ' * 2000}deep"
        page = start([Call("ReadFile", {"file_path": "page.html"}), reply])
        say(page, markup)
        ended(page)
        page.locator(".call .summary").click()
        for place in (".user p", ".result", ".markdown > div > p >> nth=0", ".code pre"):
            expect(page.locator(place)).to_contain_text(markup)
        expect(page.locator("main :is(img, script), .chats img")).to_have_count(0)
        expect(page.get_by_role("link", name="Picture: logo")).to_have_attribute("rel", "noopener noreferrer")
        addresses = page.locator(".turn a[href]").evaluate_all("links => links.map(link => link.href)")
        assert all(address.startswith(elsewhere.root) for address in addresses)
        loaded = page.evaluate("performance.getEntriesByType('resource').map(entry => entry.name)")
        assert all(name.startswith(f"http://{program.web.host}/") for name in loaded)
        assert elsewhere.connections == 0


def test_attachments_reach_the_model_and_survive_a_reload(program, start, tmp_path):
    picture = io.BytesIO()
    Image.effect_noise((700, 500), 90).save(picture, "PNG")
    pdf = b"%PDF-1.4\n%%EOF\n"
    files = {
        "noise.png": ("image/png", picture.getvalue()),
        "terms.pdf": ("application/pdf", pdf),
        "notes.txt": ("text/plain", "Grüße\r\n".encode("utf-16")),
        "program.bin": ("application/octet-stream", b"\0\1\2"),
    }
    page = start(["Seen.", "Seen again."])
    chosen = [{"name": name, "mimeType": kind, "buffer": data} for name, (kind, data) in files.items()]
    page.locator("#files").set_input_files(chosen)
    expect(page.get_by_role("alert")).to_contain_text("program.bin cannot be attached")
    with (tmp_path / "large.pdf").open("wb") as large:
        large.truncate(31_900_000)  # it would fit alone
    page.locator("#files").set_input_files(large.name)
    expect(page.get_by_role("alert")).to_contain_text("a message can have 32 MB")
    say(page, "Look")
    ended(page)
    page.reload()
    expect(page.locator("h1, .chats a")).to_have_text(["Look", "Look"])
    expect(page.locator(".user .chip")).to_have_text(["terms.pdf", "notes.txt"])
    expect(page.locator(".user img")).to_have_js_property("naturalWidth", 700)
    button(page, "Ask again").click()
    expect(replies(page)).to_have_text(["Seen again."])
    for request in program.server.requests:
        assert all(each in request.text for each in ("Grüße", b64encode(pdf).decode(), "data:image/png"))


def test_an_object_grows(program, start):
    gate = Gate()
    cities = {"type": "array", "items": {"type": "object", "properties": {"name": {"type": "string"}}}}
    schema = {"type": "object", "properties": {"cities": cities}, "required": ["cities"]}
    (program.folder / "schema.json").write_text(json.dumps(schema))
    (program.folder / "app.py").write_text("from midstream import Agent\nagent = Agent()\n")
    reply = ['{"cities": [{"name": "Oslo"}, {"name": "Ber', gate, 'gen"}]}']
    page = start([reply], "app.py", "--schema", "schema.json")
    say(page, "Two cities")
    expect(page.locator(".output .string")).to_have_text(["Oslo", "Ber"])
    gate.open()
    ended(page)
    page.reload()
    expect(page.locator(".output .string")).to_have_text(["Oslo", "Bergen"])
    expect(replies(page)).to_have_count(0)


def test_a_script_a_sub_agent_and_a_gadget_that_the_person_runs(program, start):
    (program.folder / "app.py").write_text(NESTED)
    script = Call("RunScript", {"code": "await double(n=1)\nawait double(n=2)"})
    first = [script, Call("clerk", {"task": "Pay"})]
    page = start([first, Call("locate", {}), "Done."], "app.py")
    say(page, "Go")
    expect(page.get_by_role("region", name="Approve pay?")).to_contain_text("30")
    expect(page.locator(".call b")).to_have_text(["RunScript", "double", "double", "clerk"])
    expect(page.locator(".call.nested")).to_have_count(2)
    button(page, "Approve").click()
    page.get_by_label("Its result").fill("Oslo")
    button(page, "Give").click()
    ended(page)
    assert program.server.requests[-1].results[1:] == ["Paid.", "Oslo"]


def test_a_failure_is_explained_and_a_message_can_be_edited(program, start):
    refusal = HttpError(400, {"error": {"message": "This account is closed."}})
    page = start([refusal, ["Withdrawn", Drop()], "Red.", "Blue."])
    say(page, "A colour")
    expect(page.get_by_role("alert")).to_contain_text("This account is closed.")
    button(page, "Ask again").click()
    expect(replies(page)).to_have_text(["Red."])
    expect(page.get_by_role("alert")).to_have_count(0)
    button(page, "Edit message").click()
    expect(box(page)).to_have_value("A colour")
    say(page, "Another")
    expect(replies(page)).to_have_text(["Blue."])
    expect(page.locator(".user p")).to_have_text(["Another"])
    assert "A colour" not in program.server.requests[-1].text


def test_a_phone_in_light_and_dark(program, start):
    long = "x" * 300
    wide = f"{long}\n\n```\n{long}\n```\n\n|{'column|' * 30}\n|{'-|' * 30}"
    page = start([[wide, Call("ListDirectory", {}), Call("WriteFile", {"file_path": "a", "content": long})]])
    page.set_viewport_size({"width": 360, "height": 640})
    say(page, long)
    expect(button(page, "Approve")).to_be_in_viewport()
    expect(box(page)).to_be_in_viewport(ratio=1)
    for place in ("html", ".scroller"):
        assert page.locator(place).evaluate("element => element.scrollWidth <= element.clientWidth")

    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(24, 24, 27)")
    expect(page.get_by_role("navigation")).to_be_hidden()
    button(page, "Chats").click()
    button(page, "Switch between light and dark").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.get_by_role("link", name="New chat").click()
    expect(page.get_by_role("navigation")).to_be_hidden()
    expect(page.locator(".welcome")).to_be_visible()
