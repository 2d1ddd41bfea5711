import asyncio
import concurrent.futures
import contextlib
import json
import shutil
import socket
import subprocess
import threading
from pathlib import Path

import pytest
import uvicorn

from tests.live.frontends.site import CHATS, make_app
from trio_agents import web
from trio_agents.store import Store

PACKAGES = ["@ag-ui/client@1", "ai6@npm:ai@6", "ai7@npm:ai@7", "zod"]


@pytest.fixture(scope="package")
def origin():
    server = uvicorn.Server(uvicorn.Config(make_app(), log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener, asyncio.Runner() as runner:
        loop = runner.get_loop()
        thread = threading.Thread(target=runner.run, args=[server.serve([listener])])
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}", loop
        server.should_exit = True
        thread.join()


@pytest.fixture(scope="package")
def packages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("npm")
    options = ["--ignore-scripts", "--no-audit", "--no-fund", "--prefer-offline"]
    subprocess.run(["npm", "install", "--prefix", folder, *options, *PACKAGES], check=True)
    return shutil.copy(Path(__file__).with_name("page.mjs"), folder)


class Page:
    """Calling it does something on the page, and gives what that then shows."""

    def __init__(self, client, process):
        self.client, self._process = client, process

    def begin(self, *command):
        print(json.dumps(command), file=self._process.stdin, flush=True)

    def end(self, error=None):
        page = json.loads(self._process.stdout.readline())
        self.messages, self.error = page["messages"], page.get("error")
        if error is not ...:
            assert error in page["error"] if error else "error" not in page, page
            assert page["warnings"] == []
        return page["shown"]

    def __call__(self, *command, error=None):
        self.begin(*command)
        return self.end(error)


@pytest.fixture(scope="module", params=["ai6", "ai7", "ag-ui"])
def page(request, packages):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["node", packages, request.param], **pipes) as process:
        yield Page(request.param, process)
        process.kill()


@contextlib.contextmanager
def serving(chat, loop):
    entered, leave = concurrent.futures.Future(), concurrent.futures.Future()

    async def hold():
        async with chat.serve():
            entered.set_result(None)
            await asyncio.wrap_future(leave)

    held = asyncio.run_coroutine_threadsafe(hold(), loop)
    entered.result(30)
    yield
    leave.set_result(None)
    held.result()


@pytest.fixture
def open_page(page, origin, tmp_path):
    """Serves a flow, and gives its page."""
    url, loop = origin

    def open_page(flow, approvals=True, is_served=False, **options):
        protocol = "ag-ui" if page.client == "ag-ui" else "ai-sdk"
        options |= {"protocol": protocol, "approvals": approvals}
        CHATS["chat"] = web.Chat(flow, Store(tmp_path / "db"), **options)
        if is_served:
            stack.enter_context(serving(CHATS["chat"], loop))
        page("open", f"{url}/chat", "t")
        page.url = f"{url}/chat"
        return page

    with contextlib.ExitStack() as stack:
        yield open_page
