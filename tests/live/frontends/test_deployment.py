"""Two uvicorn workers behind nginx, on PostgreSQL, and the AI SDK's real client."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

import httpx2
import pytest

from tests.live.postgres import postgres  # noqa: F401

pytestmark = pytest.mark.parametrize("page", ["ai6"], indirect=True)


def words(count):
    return "".join(f"w{number} " for number in range(count))


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Deployment:
    """Each worker keeps its socket, so nginx waits for one that is starting again."""

    def __init__(self, database, folder, stack):
        self.database, self.folder, self.workers = database, folder, {}
        self.sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in "ab"]
        ports = [each.getsockname()[1] for each in self.sockets]
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}/chat"
        self.urls = [f"http://127.0.0.1:{port}/{number}/chat" for number in (0, 1)]
        stack.callback(lambda: [self.end(number, signal.SIGKILL) for number in list(self.workers)])
        self.start(0, 1)
        kinds = "client_body", "proxy", "fastcgi", "uwsgi", "scgi"
        (folder / "nginx.conf").write_text(f"""
            daemon off; master_process off; pid nginx.pid; events {{}}
            http {{
                access_log off; {"".join(f"{kind}_temp_path {kind};" for kind in kinds)}
                upstream both {{ server 127.0.0.1:{ports[0]}; server 127.0.0.1:{ports[1]}; }}
                server {{
                    listen 127.0.0.1:{port};
                    location / {{ proxy_pass http://both; }}
                    location /0/ {{ proxy_pass http://127.0.0.1:{ports[0]}/; }}
                    location /1/ {{ proxy_pass http://127.0.0.1:{ports[1]}/; }}
                }}
            }}""")
        program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
        assert program, "Install nginx."
        command = [program, "-p", folder, "-c", "nginx.conf", "-e", "nginx.log"]
        stack.callback(stack.enter_context(subprocess.Popen(command)).kill)
        wait_until((folder / "nginx.pid").exists)

    def start(self, *numbers):
        """The first lets a reply finish when it is ended, and the second does not."""
        for number in numbers:
            descriptor = self.sockets[number].fileno()
            given = [self.database, self.folder, str(descriptor), str([20, 0][number])]
            command = [sys.executable, "-m", "tests.live.frontends.site", *given]
            options = {"pass_fds": [descriptor], "stdout": subprocess.PIPE}
            self.workers[number] = subprocess.Popen(command, **options)
        for number in numbers:
            assert self.workers[number].stdout.readline() == b"ready\n"

    def end(self, number, how):
        with self.workers.pop(number) as worker:
            worker.send_signal(how)

    def is_asking(self, message):
        return (self.folder / message).exists()


@pytest.fixture(scope="module")
def site(postgres, tmp_path_factory):  # noqa: F811
    with contextlib.ExitStack() as stack:
        yield Deployment(postgres.new_database(), tmp_path_factory.mktemp("site"), stack)


@pytest.mark.parametrize("then", ["reload", "resume"])
def test_a_reload_or_a_lost_connection_loses_no_word_and_doubles_none(site, page, then):
    for at in 0, 9, 19:
        page("open", site.url)
        page("at", f"w{at} ", "stop", "say", f"20 {then} {at}", error=...)
        for command in then, "reload":
            assert [part[-1] for part in page(command)] == [f"20 {then} {at}", words(20)]


@pytest.mark.parametrize("stopper", [0, 1])
def test_stop_works_on_either_worker(site, page, stopper):
    page("open", site.urls[0])
    message = f"3 stall {stopper}"
    shown = page("at", "w2 ", site.urls[stopper], "say", message)
    assert not site.is_asking(message)
    assert (shown[-1][-1], page.messages[-1]["metadata"]["ending"]) == (words(3), "stopped")
    assert page("reload") == shown


def test_a_closed_tab_ends_the_request_after_the_linger(site, page):
    page("open", site.url)
    page("at", "w2 ", "stop", "say", "3 stall closed", error=...)
    assert site.is_asking("3 stall closed")
    wait_until(lambda: not site.is_asking("3 stall closed"))
    assert page("reload")[-1][-1] == words(3)
    assert page.messages[-1]["metadata"]["ending"] == "stopped"


def test_a_post_to_the_other_worker_stops_a_reply_that_nobody_watches(site, page):
    page("open", site.urls[0], "moved on")
    page("at", "w2 ", "stop", "say", "3 stall left", error=...)
    page("open", site.urls[1], "moved on")
    assert page("say", "2")[-1][-1] == words(2)
    assert [part[-1] for part in page("reload")] == ["3 stall left", words(3), "2", words(2)]
    newest = httpx2.get(site.url).json()[0]
    assert (newest["id"], newest["title"]) == ("moved on", "3 stall left")


@pytest.mark.parametrize(
    ("worker", "message", "texts"),
    [(0, "80 deploy", [words(80)]), (1, "3 stall deploy", [words(3), words(3)])],
    ids=["drained", "cut"],
)
def test_a_deploy_loses_nothing_that_was_shown(site, page, worker, message, texts):
    page("open", site.urls[worker], message.replace(" ", "-"))
    page.begin("say", message)
    wait_until(lambda: site.is_asking(message))
    time.sleep(0.3)
    site.workers[worker].terminate()
    seen = page.end(error="the reply goes on")[-1][-1]
    page("open", site.urls[1 - worker], message.replace(" ", "-"))
    assert [part[-1] for part in page("reload")[1:]] == texts
    assert texts[0].startswith(seen)
    assert str(page.messages).count("'cut': True") == len(texts) - 1
    assert page("say", "1")[-1][-1] == words(1)
    site.workers[worker].wait()
    site.end(worker, signal.SIGKILL)
    site.start(worker)
