"""The example `support_desk`, driven in Chromium.

Each test leaves screenshots of its states in its temporary folder, if ``SCREENSHOTS`` is set.
"""

import contextlib
import os
import re
import shutil
import signal
import subprocess
import sys
import uuid

import attrs
import httpx2
import pytest
import trio
from anyio.from_thread import start_blocking_portal
from playwright.sync_api import expect, sync_playwright

from tests.support.desk import CHOOSE, EXAMPLE, TO_BILLING, load, refund, running
from tests.support.procs import marked
from tests.support.server import PARK, chat_delta, chat_text, error, serve
from trio_agents._nursery import open_nursery

FLAGS = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
FLAGS += ["--disable-background-networking", "--disable-component-update"]
HOSTILE = '<img src=x onerror="window.owned=1"><script>window.owned=1</script><b>&amp;</b>'
ONCE = chat_delta(content="Once upon")
DESKTOP, PHONE = {"width": 1100, "height": 700}, {"width": 360, "height": 680}
KETTLE = "Refund $35 for your kettle?"
NOTE_BLINKS = """new MutationObserver(() => {
  const isShown = Boolean(document.querySelector(".assistant .text")?.textContent);
  window.hasBlinked ||= window.wasShown && !isShown;
  window.wasShown = isShown;
}).observe(document, { subtree: true, childList: true, characterData: true });"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A copy of the example as a clone has it, so that nothing is built in the checkout."""
    made = shutil.ignore_patterns("node_modules", "built", "*.sqlite3*")
    return shutil.copytree(EXAMPLE, tmp_path_factory.mktemp("example") / "desk", ignore=made)


@pytest.fixture(scope="module")
def example(folder):
    example = load(folder)
    example["build_page"]()
    return example


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "These tests need Chromium on PATH."
    expect.set_options(timeout=30_000)
    with (
        sync_playwright() as playwright,
        contextlib.closing(playwright.chromium.launch(executable_path=chromium, args=FLAGS)) as it,
    ):
        yield it


@pytest.fixture
def visit(browser):
    """Opens an address in a browser that has never been there."""
    errors = []
    with contextlib.ExitStack() as stack:

        def visit(url, **options):
            context = stack.enter_context(browser.new_context(**{"viewport": DESKTOP} | options))
            context.on("weberror", lambda error: errors.append(error.error))
            page = context.new_page()
            page.goto(url)
            return page

        yield visit
    assert errors == []


@attrs.define
class Network:
    """Lies between the browser and the desk, and can fail."""

    port: int
    is_up: bool = True
    connections: list = attrs.field(factory=list)

    def cut(self):
        self.is_up = False
        for scope in self.connections:
            scope.cancel()

    async def carry(self, near):
        async def copy(source, target):
            with contextlib.suppress(trio.BrokenResourceError):
                async for data in source:
                    await target.send_all(data)
            nursery.cancel_scope.cancel()

        if self.is_up:
            far = await trio.open_tcp_stream("127.0.0.1", self.port)
            async with far, trio.open_nursery() as nursery:
                self.connections.append(nursery.cancel_scope)
                nursery.start_soon(copy, near, far)
                nursery.start_soon(copy, far, near)


@attrs.frozen
class Desk:
    url: str
    requests: list
    """What its model was asked."""
    network: Network
    call: object
    """Calls a function in the servers' thread."""

    def heard(self, index):
        return [message["content"] for message in self.requests[index].json["messages"][1:]]


@pytest.fixture
def start(example, tmp_path):
    """Starts the desk on a model that gives these replies."""

    @contextlib.asynccontextmanager
    async def serving(replies, options):
        async with (
            serve(*replies) as server,
            running(example, server, tmp_path / "db", **options) as url,
            open_nursery() as nursery,
        ):
            network = Network(int(url.rpartition(":")[2]))
            listeners = await trio.open_tcp_listeners(0, host="127.0.0.1")
            await nursery.start(trio.serve_listeners, network.carry, listeners)
            port = listeners[0].socket.getsockname()[1]
            yield Desk(f"http://127.0.0.1:{port}", server.requests, network, portal.call)
            nursery.cancel_scope.cancel()

    def start(*replies, **options):
        return stack.enter_context(portal.wrap_async_context_manager(serving(replies, options)))

    with start_blocking_portal("trio") as portal, contextlib.ExitStack() as stack:
        yield start


@pytest.fixture
def look(tmp_path):
    def look(page, state):
        if not os.environ.get("SCREENSHOTS"):
            return
        size = page.viewport_size
        for viewport, scheme in (DESKTOP, "light"), (PHONE, "dark"):
            page.set_viewport_size(viewport)
            page.emulate_media(color_scheme=scheme)
            page.screenshot(path=tmp_path / f"{state}-{viewport['width']}.png")
        page.set_viewport_size(size)

    return look


def box(page):
    return page.get_by_role("textbox", name="Message")


def button(page, name):
    return page.get_by_role("button", name=name)


def orders(page):
    return page.get_by_role("region", name="Your orders")


def say(page, text):
    box(page).fill(text)
    button(page, "Send").click()


def expect_log(page, *texts):
    expect(page.get_by_role("log").locator("p")).to_have_text(list(texts))


def expect_for_good(page, *texts):
    expect_log(page, *texts)
    page.reload()
    expect_log(page, *texts)


def press(page, name):
    """Reach the control of that name with Shift+Tab, and press Enter."""
    control = button(page, name).or_(page.get_by_role("link", name=name)).last
    expect(control).to_be_enabled()
    for _ in range(15):
        page.keyboard.press("Shift+Tab")
        if control.evaluate("control => control === document.activeElement"):
            return page.keyboard.press("Enter")
    pytest.fail(f"The keyboard does not reach {name}.")


async def closed(request):
    with trio.fail_after(30):
        await request.closed.wait()


def test_a_refund_by_keyboard_alone_and_across_reloads(start, visit, look):
    answers = chat_text("It is on its way."), chat_text("It is paid.")
    desk = start(TO_BILLING, CHOOSE, refund("kettle"), *answers)
    page = visit(desk.url)
    expect(button(page, "Send")).to_be_enabled()
    look(page, "empty")
    page.keyboard.type("A refund.\n")
    opening = "A refund.", "Passed to billing."
    expect_for_good(page, *opening, "Which order do you mean?")
    look(page, "choosing")
    press(page, "The kettle")
    expect(box(page)).to_be_focused()
    expect_for_good(page, *opening, "You chose the kettle.", KETTLE)
    expect(page.get_by_role("status")).to_have_text(KETTLE)
    expect(orders(page)).to_contain_text("kettle, $35 delivered")
    look(page, "asking")
    press(page, "Approve")
    expect(box(page)).to_be_focused()
    expect(page.get_by_role("status")).to_have_text("It is on its way.")
    expect(orders(page)).to_contain_text("kettle, $35 refunded")
    paid = "You chose the kettle.", "Refunded $35 for your kettle.", "It is on its way."
    expect_for_good(page, *opening, *paid)
    look(page, "refunded")
    assert "kettle" in desk.heard(2)[-1]
    press(page, "Regenerate")
    expect_for_good(page, *opening, *paid[:-1], "It is paid.")


def test_a_reply_carries_on_through_a_reload_and_a_lost_connection(start, visit, look):
    gates = trio.Event(), trio.Event()
    story = [ONCE, gates[0], chat_delta(content=" a time"), gates[1], *chat_text(", the end.")]
    desk = start(TO_BILLING, refund("kettle"), story)
    page = visit(desk.url)
    say(page, "Refund it.")
    button(page, "Approve").click()
    opening = "Refund it.", "Passed to billing.", "Refunded $35 for your kettle."
    expect_for_good(page, *opening, "Once upon")
    desk.call(gates[0].set)
    expect_log(page, *opening, "Once upon a time")
    look(page, "replying")

    desk.call(desk.network.cut)
    expect(page.get_by_role("alert")).to_have_text("The desk cannot be reached. Trying again…")
    expect(button(page, "Regenerate")).to_have_count(0)
    look(page, "offline")
    desk.network.is_up = True
    expect(button(page, "Stop")).to_be_visible()
    desk.call(gates[1].set)
    expect_log(page, *opening, "Once upon a time, the end.")
    expect(page.get_by_role("alert")).to_be_empty()
    assert len(desk.requests) == 3


def test_stop_regenerate_and_edit(start, visit, look):
    desk = start([ONCE, PARK], *map(chat_text, ["a time.", "a hill.", "Roses."]))
    page = visit(desk.url)
    say(page, "A story.")
    expect_log(page, "A story.", "Once upon")
    assert not desk.requests[0].closed.is_set()
    button(page, "Stop").click()
    desk.call(closed, desk.requests[0])
    expect(box(page)).to_be_focused()
    opening = "A story.", "Once upon", "This reply was stopped."
    expect_for_good(page, *opening)

    say(page, "Go on.")
    expect_log(page, *opening, "Go on.", "a time.")
    press(page, "Regenerate")
    expect_for_good(page, *opening, "Go on.", "a hill.")
    press(page, "Edit")
    look(page, "editing")
    page.keyboard.press("Escape")
    expect(button(page, "Edit").last).to_be_focused()
    button(page, "Edit").first.click()
    page.keyboard.type(" No, a poem.\n")
    expect_for_good(page, "A story. No, a poem.", "Roses.")
    assert desk.heard(1) == desk.heard(2) == ["A story.", "Once upon", "Go on."]
    assert desk.heard(3) == ["A story. No, a poem."]


def test_with_the_server_down_nothing_is_lost_or_drawn_as_sent(start, visit, look):
    desk = start(TO_BILLING, refund("kettle"), chat_text("Very well."))
    page = visit(desk.url)
    say(page, "Refund it.")
    expect(button(page, "Approve")).to_be_enabled()
    desk.call(desk.network.cut)
    say(page, "Well?")
    expect(page.get_by_role("alert")).to_have_text("That was not sent. The desk cannot be reached.")
    expect(box(page)).to_have_value("Well?")
    button(page, "Approve").click()
    expect(button(page, "Approve")).to_be_enabled()
    expect_log(page, "Refund it.", "Passed to billing.", KETTLE)
    look(page, "unsent")

    desk.network.is_up = True
    button(page, "Decline").click()
    declined = "You declined the refund of $35 for your kettle."
    expect_log(page, "Refund it.", "Passed to billing.", declined, "Very well.")
    expect(page.get_by_role("alert")).to_be_empty()
    expect(orders(page)).not_to_contain_text("refunded")


def test_a_message_whose_answer_was_lost_is_found_again(start, visit):
    def lose_the_answer(route):
        route.fetch()
        route.abort()

    page = visit(start(chat_text("Hello.")).url)
    expect(button(page, "Send")).to_be_enabled()
    page.route(lambda url: url.endswith("/api/chat"), lose_the_answer)
    say(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text("arrived after all")
    expect_log(page, "Hi", "Hello.")


def test_older_chats_and_messages_are_a_press_away(start, visit):
    desk = start(*[chat_text("Yes.")] * 32)
    with httpx2.Client(base_url=desk.url, verify=False, timeout=30) as client:
        for number, thread in enumerate([*map(str, range(20)), *["long"] * 11]):
            said = {"id": str(number), "role": "user", "parts": [{"type": "text", "text": "So?"}]}
            client.post("/api/chat", json={"id": thread, "messages": [said]})
    page = visit(f"{desk.url}/#long")
    button(page, "Show earlier messages").click()
    button(page, "Show older chats").click()
    expect(page.get_by_role("article")).to_have_count(22)
    say(page, "And?")
    expect_log(page, *["So?", "Yes."] * 11, "And?", "Yes.")
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_count(21)
    expect(button(page, "Show")).to_have_count(0)


def test_a_double_click_acts_once(start, visit):
    def click_twice(name, until):
        """The second click lands where the first did, once the page has changed under it."""
        button(page, name).click()
        expect(button(page, until)).to_be_enabled()
        button(page, until).hover()
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)

    gate = trio.Event()
    desk = start([gate, *TO_BILLING], refund("kettle", "lamp"), chat_text("Done."))
    page = visit(desk.url)
    box(page).fill("Refund both.")
    click_twice("Send", until="Stop")
    desk.call(gate.set)
    click_twice("Approve", until="Approve")
    button(page, "Decline").click()
    outcomes = "Refunded $35 for your kettle.", "You declined the refund of $60 for your lamp."
    expect_for_good(page, "Refund both.", "Passed to billing.", *outcomes, "Done.")
    expect(orders(page)).to_contain_text("lamp, $60 arriving")


def test_tabs_and_browsers_share_threads_and_keep_nothing(start, visit):
    desk = start(*map(chat_text, ["One.", "Two.", "Three."]))
    page = visit(desk.url)
    say(page, "First")
    expect_log(page, "First", "One.")
    asked = []
    page.context.on("request", lambda request: asked.append(request.url))
    tab = page.context.new_page()
    tab.goto(page.url)
    say(tab, "Second")
    for each in tab, page:
        expect_log(each, "First", "One.", "Second", "Two.")
    press(page, "New chat")
    expect_log(page)
    say(page, "Third")
    expect_log(page, "Third", "Three.")
    assert page.context.storage_state(indexed_db=True) == {"cookies": [], "origins": []}
    assert page.evaluate("sessionStorage.length") == 0

    other = visit(desk.url)
    expect(other.get_by_role("navigation").get_by_role("link")).to_have_text(["Third", "First"])
    other.get_by_role("link", name="First").click()
    expect_log(other, "First", "One.", "Second", "Two.")
    assert sum(url.endswith("/stream") for url in asked) <= 5  # neither keeps waking the other


def test_what_went_wrong_is_marked_and_the_quota_is_explained(start, visit, look):
    cut = chat_text("Once upon", finish="length")
    paying = [TO_BILLING, refund("kettle"), chat_text("Paid."), refund("kettle"), error(500, "KEY")]
    desk = start(cut, *paying, quota=6)
    page = visit(desk.url)
    say(page, "A story.")
    log = ["A story.", "Once upon", "This reply was cut short."]
    expect_log(page, *log)
    say(page, "Refund it.")
    button(page, "Approve").click()
    log += ["Refund it.", "Passed to billing.", "Refunded $35 for your kettle.", "Paid."]
    expect_log(page, *log)
    say(page, "Again.")
    button(page, "Approve").click()
    log += ["Again.", "The refund of $35 for your kettle failed.", "This reply failed."]
    expect_log(page, *log)
    say(page, "Why?")
    expect_for_good(page, *log, "Why?", re.compile("allowance for this month. It renews"))
    look(page, "failures")


def test_on_a_phone_text_stays_text_and_one_can_scroll_up(start, visit, look):
    gate = trio.Event()
    text = f'{HOSTILE}\n\ndata: {{"type": "finish"}}\n{"w" * 200}' + "\nA line." * 50
    desk = start([chat_delta(content=text), gate, chat_delta(content="\nMore." * 9), PARK])
    page = visit(desk.url, viewport=PHONE, has_touch=True, is_mobile=True)
    page.add_init_script(NOTE_BLINKS)
    say(page, HOSTILE)
    expect_for_good(page, HOSTILE, text)
    log = page.get_by_role("log")
    assert log.evaluate("log => log.scrollTop") > 0
    log.evaluate("log => log.scrollTo(0, 0)")
    desk.call(gate.set)
    expect(log).to_contain_text("More.")
    assert not page.evaluate("window.hasBlinked")
    assert log.evaluate("log => [log.scrollTop, log.scrollWidth]") == [0, PHONE["width"]]
    look(page, "scrolled")
    button(page, "Jump to the latest").tap()
    expect(log.locator(".dots")).to_be_in_viewport()
    button(page, "Stop").tap()
    expect(button(page, "Regenerate")).to_be_enabled()
    page.set_viewport_size(PHONE | {"height": 400})  # its keyboard comes up
    expect(button(page, "Regenerate")).to_be_in_viewport()
    page.set_viewport_size(PHONE)

    button(page, "Chats").tap()
    expect(page.get_by_role("link", name=HOSTILE[:20])).to_be_visible()
    look(page, "drawer")
    assert (page.locator("#app :is(img, script, b)").count(), page.evaluate("window.owned")) == (
        0,
        None,
    )
    for control in page.locator(":is(button, a, textarea):visible").all():
        assert control.bounding_box()["height"] >= 44
    page.keyboard.press("Escape")
    expect(button(page, "Chats")).to_be_focused()


def test_one_command_starts_it_on_the_local_model(folder, visit, look):
    argv = [sys.executable, folder / "start.py", "--port", "0"]
    env = os.environ | {"MARK": (mark := uuid.uuid4().hex)}
    with subprocess.Popen(argv, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = next(
                found[1] for line in process.stderr if (found := re.search(r"on (http\S+)", line))
            )
            page = visit(url)
            page.set_default_timeout(300_000)
            button(page, "When will my lamp arrive?").click()
            button(page, "Regenerate").wait_for()
            expect(page.get_by_role("status")).to_contain_text("Friday")
            look(page, "local")
        finally:
            process.send_signal(signal.SIGINT)
            log = process.stderr.read()
    assert (process.returncode, marked(mark), "Traceback" in log) == (0, [], False)
