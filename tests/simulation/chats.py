"""Users at a chat, whose posts come twice, late, or from a second tab."""

import itertools
import json

import attrs
import trio

from tests.simulation import checks
from tests.simulation.pages import AgUiPage, AiSdkPage, Garbled, Page
from tests.simulation.ways import StoreUser
from tests.simulation.world import PASSWORD, SECRET, Task
from trio_agents import Token
from trio_agents.store import DatabaseFault, LeaseLost
from trio_agents.web import Chat, redact

PAGES = {page.protocol: page for page in (AiSdkPage, AgUiPage)}
LINGER = 1
_NOTICING_SECONDS = 3
_MAY_CHANGE_A_REPLY = "regeneration", "edit", "second tab", "cancel", "crash", "stop"
_SCOPE = {"type": "http", "method": "POST", "headers": []}


def make_chat(scenario, process):
    view = _without_password if scenario.has_view else redact
    options = scenario.options(process)
    return Chat(
        process.flow,
        process.store,
        protocol=scenario.protocol,
        approvals=True,
        view=view,
        earlier=process.earlier,
        **options,
    )


def _without_password(event):
    return None if isinstance(event, Token) and PASSWORD in event.text else redact(event)


@attrs.frozen
class Post:
    task: Task
    body: dict
    page: Page
    """As it stood when it posted this. Each copy of the post gets a copy of it."""
    rewinds: bool = False
    """Whether it is an edit or a regeneration. Some of those nobody can tell from their copies."""

    @property
    def message(self):
        """The id of the user's message that it is about."""
        return [each["id"] for each in self.page.messages if each["role"] == "user"][-1]


class ChatUser(StoreUser):
    """Everyone's thread has the same id. The staff, who decide some calls, use `Chat.thread`."""

    def __init__(self, scenario, name):
        super().__init__(scenario, name)
        self.page = PAGES[scenario.protocol](itertools.count(1))
        self._ids = {}  # of the message of each task that the page shows
        self._post = None
        self._answered = []

    def bound(self, process):
        return process.chat.thread(self.name, "thread")

    def run_options(self, process):
        return {}

    async def see_through(self, task, is_patient=False):
        await super().see_through(task, is_patient)
        if self._may_regenerate(task):
            await self._regenerate(task)
        if self._answered and self.mishaps.is_due("late copy"):
            post = self.random.choice(self._answered)
            self.mishaps.happen(self.name, "late copy", f"of a post for {post.task.name}")
            await self._deliver(post)

    async def say(self, task):
        edited = list(self._ids)[-self.random.choice([1, 1, 2]) :]
        is_edit = edited and edited[0].began and not task.is_rude
        is_edit = bool(is_edit) and self.mishaps.is_due("edit")
        id = self._ids[edited[0]] if is_edit else f"message {task.name}"
        if is_edit:
            self.mishaps.happen(self.name, "edit", f"of {edited[0].name}")
            self.page.go_back_to(id)
        body = self.page.say(id, task.text, is_edit)
        known = len(self.world.errors)
        await self._send(task, body, rewinds=is_edit)
        # Only the server knows whether a lost edit has been made, so the user sees it through.
        while is_edit and not task.began and self._may_be_lost(self.world.errors[known:]):
            known = len(self.world.errors)
            await self._send(task, None)
        for earlier in self.world.tasks.values() if is_edit else ():
            is_later = earlier in edited or (earlier.began or 0) > edited[0].began
            if earlier.owner == self.name and earlier is not task and is_later:
                self._ids.pop(earlier, None)
                earlier.is_edited_away = True
        if not task.is_rude:
            self._ids[task] = id

    def _may_be_lost(self, errors):
        if self.outcome == "failed":
            return any(isinstance(error, DatabaseFault | LeaseLost) for error in errors)
        return self.outcome not in ("completed", "paused")

    async def go_on(self, task):
        is_cut_off = self.outcome in ("cut", "crashed")
        if self.outcome == "paused" and self.page.asked:
            verdicts = {id: self.world.verdict(each) for id, each in self.page.asked.items()}
            await self._send(task, self.page.decide(verdicts))
        elif self.scenario.is_served and is_cut_off and task.began and self.random.random() < 0.6:
            if self.outcome == "cut" and self.random.random() < 0.3:
                await self._walk_away()
            await self._resume_watching(task)
        elif self._may_regenerate(task):
            await self._regenerate(task)
        elif self.outcome in ("refused", "paused") and task.began:
            await super().go_on(task)
            self.page.asked.clear()
            if self.outcome == "paused":
                await super().decide(task)
        else:
            await self._send(task, None)

    async def decide(self, task):
        if self.random.random() < 0.5:
            await super().decide(task)

    def _may_regenerate(self, task):
        is_last = task.began and not task.is_rude and self.outcome != "overtaken"
        return is_last and self.mishaps.strikes(self.name, "regeneration")

    async def _regenerate(self, task):
        task.is_regenerated = True
        await self._send(task, self.page.regenerate(self._ids[task], task.text), rewinds=True)

    async def _send(self, task, body, rewinds=False):
        """Post ``body`` or, with none, the last one again."""
        if body is not None:
            self._post = Post(task, body, self.page.copy(), rewinds)
        post, outcomes = self._post, []
        task.is_stopped = False
        async with self.among_others() as others:
            self.lurk(others, "copy", lambda: self._deliver(post))
            self.lurk(others, "stop", lambda: self.stop(task))
            if not post.rewinds:
                self.lurk(others, "second tab", lambda: self._post_from_second_tab(post, outcomes))
            self.outcome, self.page = await self._deliver(post)
        if outcomes and outcomes != ["busy"]:
            self.outcome = "overtaken"
        elif self.outcome in ("completed", "paused"):
            await self._compare_with_history(task)
        if not self.scenario.is_served:
            self.world.expect_nothing_running(self.name, "after the response")
        if body and not rewinds and task.began and self.outcome in ("completed", "paused"):
            self._answered.append(post)

    async def _compare_with_history(self, task):
        async def compare(process, nursery):
            history = await process.chat.history(self.name, "thread")
            self._check_is_public(repr(history))
            id = self._post.message
            built, loaded = [self.page.reply_to(id, each) for each in (self.page.messages, history)]
            self.world.expect(built == loaded, f"the page built {built}, and history has {loaded}")
            return "done reloading"

        # These may have changed the reply since.
        if not self.mishaps.happened & {"stop", "second tab", *["copy"] * self._post.rewinds}:
            await self.attempt(compare)

    async def _resume_watching(self, task):
        """As a page does that has been reloaded. It throws away its own copy of the reply."""
        page = self._post.page.copy()
        page.go_back_to(self._post.message)
        page.say(self._post.message, task.text)

        async def watch(process, nursery):
            response = process.chat.watch(self.name, "thread")
            return await self.receive(response, page, process, nursery)

        self.world.log(self.name, "reloads")
        self.outcome = await self.attempt(watch)
        if self.outcome in ("completed", "paused"):
            self.page = page
            await self._compare_with_history(task)

    async def _walk_away(self):
        """Nobody is billed for a reply that nobody watches."""
        self.world.log(self.name, "walks away")
        await trio.sleep(LINGER + _NOTICING_SECONDS)
        if self.mishaps.happened <= {"cancel"} and not self.world.verdicts:
            self.world.expect_nothing_running(self.name, "long after the page was closed")

    async def stop_in(self, process):
        await process.chat.stop(self.name, "thread")

    async def _post_from_second_tab(self, first, outcomes):
        task, page = self.world.new_task(self.name, 1), first.page.copy()
        outcome, _ = await self._deliver(
            Post(task, page.say(f"message {task.name}", task.text), page)
        )
        outcomes.append(outcome)

    @property
    def is_resumed_by_others(self):
        # A regeneration may still be waiting for the reply of a post that was cut off.
        if self.scenario.is_served and self._post.rewinds and self.outcome in ("cut", "crashed"):
            return True
        return not {"rival", "copy", "late copy", "second tab"}.isdisjoint(self.mishaps.allowed)

    async def _deliver(self, post):
        """Gives the outcome, and the page that it leaves."""
        page = post.page.copy()

        async def work(process, nursery):
            response = process.chat.respond(post.body, user=self.name)
            return await self.receive(response, page, process, nursery)

        outcome = await self.attempt(work)
        if outcome == "completed":
            checks.output_is_right(self.scenario, post.task, " ".join(page.texts.values()))
        return outcome, page

    async def receive(self, response, page, process, nursery):
        """Be the ASGI server, and the browser behind it. Gives the outcome."""
        gone, status, text = trio.Event(), None, ""

        async def receive():
            await gone.wait()
            return {"type": "http.disconnect"}

        async def send(message):
            nonlocal status, text
            if self.scenario.reader_delay:
                await trio.sleep(self.scenario.reader_delay)
            await trio.lowlevel.checkpoint_if_cancelled()
            if process.is_alive and not gone.is_set():
                status = message.get("status", status)
                text += message.get("body", b"").decode()

        async def shut_down():
            await process.is_leaving.wait()
            server.cancel()

        self.lurk(nursery, "cancel", gone.set)
        try:
            with trio.CancelScope() as server:
                nursery.start_soon(shut_down)
                await response(_SCOPE, receive, send)
        finally:
            self._show(page, text if status == 200 else "")
        if status == 204:
            return "late"
        if status not in (200, None):
            self.world.log(self.name, f"gets {status}: {text}")
            self.world.expect(status == 409, f"a post got {status}")
            is_stale = not self.mishaps.happened.isdisjoint(_MAY_CHANGE_A_REPLY)
            self.world.expect(is_stale or "has changed" not in text, "a page was taken for stale")
            return "busy" if "busy" in text else "refused"
        is_whole = status and process.is_alive and not gone.is_set()
        self.world.expect(not is_whole or page.outcome != "cut", "a stream has no last event")
        return page.outcome

    def _check_is_public(self, text):
        others = [name for name, task in self.world.tasks.items() if task.owner != self.name]
        for word in SECRET, PASSWORD, *[f"{name}:" for name in others]:
            self.world.expect(word not in text, f"{self.name}'s page was sent {word}")

    def _show(self, page, text):
        self._check_is_public(text)
        page.begin()
        try:
            for line in text.splitlines():
                if line.startswith("data: {"):
                    page.feed(json.loads(line.removeprefix("data: ")))
        except Garbled as error:
            self.world.expect(False, f"{self.name}'s page throws: {error}")
