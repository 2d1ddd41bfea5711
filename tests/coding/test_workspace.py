import codecs
import os
import re
import threading

import pytest
import trio

from tests.coding.working import agent_for, call, results, results_of
from trio_agents import CompositionError, RunPaused
from trio_agents._paths import inside
from trio_agents.coding import workspace
from trio_agents.coding._workspace import folder, pages
from trio_agents.processes import Sandbox
from trio_agents.store import Store


def read(path="f", **arguments):
    return call("read_file", path=path, **arguments)


def edit(old, new, path="f", **arguments):
    return call("edit_file", path=path, old_str=old, new_str=new, **arguments)


def write(path="f", content="new\n"):
    return call("write_file", path=path, content=content)


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


async def test_access_decides_the_tools(root):
    offered = {}
    for access in ("read", "edit", "all"):
        agent = agent_for(root, access=access)
        await agent("Go")
        offered[access] = [each.name for each in agent.model.requests[0].tools]
    assert offered["read"] == ["read_file", "list_files", "search_files"]
    assert offered["edit"] == [*offered["read"], "write_file", "edit_file"]
    assert offered["all"] == [*offered["edit"], "shell", "shell_output", "shell_end"]


async def test_the_users_mistakes_are_raised(root):
    with pytest.raises(CompositionError, match="access="):
        workspace(root, access="write")
    with pytest.raises(CompositionError, match="only on commands"):
        workspace(root, access="edit", needs_approval=lambda path: True)
    with pytest.raises(CompositionError, match="takes 'cmd'"):
        workspace(root, access="all", needs_approval=lambda cmd: True)
    with pytest.raises(CompositionError, match="no folder"):
        await results(root / "nowhere")


async def test_no_path_leads_out_of_the_root(root, tmp_path):
    (tmp_path / "root-2").mkdir()
    (secret := tmp_path / "root-2/secret").write_text("invented")
    (root / "file").symlink_to(secret)
    (root / "folder").symlink_to(secret.parent)
    (root / "dangling").symlink_to(tmp_path / "made")
    paths = ["../root-2/secret", str(secret), "file", "folder/secret", "folder/new/x", "dangling"]
    calls = [each for p in paths for each in (read(p), write(p), edit("invented", "x", p))]
    calls += [call("list_files", path="folder"), call("search_files", pattern="i", path="..")]
    *refused, found, listed = await results(
        root, calls, call("search_files", pattern="invented"), call("list_files")
    )
    assert all(each.is_error and "outside the workspace" in each.text for each in refused)
    assert (found.text, "secret" in listed.text) == ("No line matches.", False)
    assert (secret.read_text(), sorted(os.listdir(tmp_path))) == ("invented", ["root", "root-2"])


@pytest.mark.parametrize("attempt", [read("sub/f"), write("sub/g")], ids=["read", "write"])
async def test_a_folder_that_becomes_a_link_after_its_check_is_not_followed(
    root, tmp_path, monkeypatch, attempt
):
    (root / "sub").mkdir()
    (tmp_path / "f").write_text("invented")
    find = folder.Folder.find

    def find_then_swap(*args, **kwargs):
        found = find(*args, **kwargs)
        (root / "sub").rmdir()
        (root / "sub").symlink_to(tmp_path)
        return found

    monkeypatch.setattr(folder.Folder, "find", find_then_swap)
    [result] = await results(root, attempt)
    assert result.is_error and not (tmp_path / "g").exists()


async def test_a_link_inside_the_root_is_followed_and_stays_a_link(root):
    (root / "real").write_text("a\n")
    (root / "f").symlink_to("real")
    await results(root, read(str(root / "real")), edit("a", "b"))
    assert (root / "f").is_symlink() and (root / "real").read_text() == "b\n"


async def test_nothing_of_gits_is_written(repo):
    (repo / "link").symlink_to(".git")
    (repo / "apart/objects").mkdir(parents=True)
    (repo / "apart/refs").mkdir()
    (repo / "apart/HEAD").touch()
    paths = [".git/config", "link/hooks/x", "sub/.git", "sub/.GIT/config", "apart/config"]
    seen, *refused, allowed = await results(
        repo, [read(".git/config"), *map(write, paths), write(".github/x")]
    )
    assert all("belongs to git" in each.text for each in refused)
    assert not (seen.is_error or allowed.is_error or (repo / "sub").exists())


async def test_the_file_tools_obey_the_sandbox(root, monkeypatch):
    monkeypatch.setenv("HOME", str(root))
    for name in ("src/f", "src/.env", "src/fixed", "other", ".ssh/key"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(f"text of {name}")
    (root / "src/link").symlink_to(".env")
    src = root / "src"
    sandbox = Sandbox(write=[src], hide=[src / ".env", src / "later"], read=[src / "fixed"])
    hidden = [read("src/.env"), read("src/link"), read(".ssh/key"), write("src/later")]
    fixed = [write("src/fixed"), write("other"), write("src/.mcp.json")]
    others = [call("search_files", pattern="text"), call("list_files"), write("src/new")]
    *refused, found, listed, written = await results(root, hidden, fixed, others, sandbox=sandbox)
    assert ["is hidden" in each.text for each in refused] == [True] * 4 + [False] * 3
    assert all("read-only" in each.text for each in refused[4:])
    assert re.findall("(?m)^[^:]+", found.text) == ["other", "src/f", "src/fixed"]
    assert ".env" not in listed.text and not written.is_error


@pytest.mark.parametrize("change", [write(), edit("one", "new")], ids=["write", "edit"])
async def test_a_file_is_changed_only_as_the_model_last_saw_it(root, change):
    (root / "f").write_text("one\n")
    before = (root / "f").stat()

    def meddle():
        (root / "f").write_text("one!")
        os.utime(root / "f", ns=(before.st_atime_ns, before.st_mtime_ns))

    unread, _, _, stale = await results(
        root, change, read(), call("meddle"), change, tools=[meddle]
    )
    assert "You have not read it" in unread.text and "It has changed" in stale.text
    assert (root / "f").read_text() == "one!"


async def test_what_was_read_is_remembered_through_a_pause(root):
    (root / "f").write_text("one\n")
    agent = agent_for(root, read(), edit("one", "two"), needs_approval=True)
    with pytest.raises(RunPaused) as paused:
        await agent("Go")
    snapshot = paused.value.snapshot
    assert (root / "f").read_text() == "one\n"
    await agent(snapshot.approve(snapshot.pending[0].id))
    assert (root / "f").read_text() == "two\n"


async def test_the_edits_of_one_reply_are_all_made_in_order(root):
    (root / "f").write_text("<0>")
    edits = [edit(f"<{n}>", f"{n}<{n + 1}>") for n in range(8)]
    *_, last = await results(root, [read(), *edits, read()])
    assert last.text.endswith("]\n1\t01234567<8>")


async def test_of_agents_that_edit_one_file_at_once_none_loses_an_edit_unawares(root):
    (root / "f").write_text("abcd")
    have_read, all_read = [], trio.Event()

    async def meet():
        have_read.append(1)
        if len(have_read) == 4:
            all_read.set()
        await all_read.wait()

    agents = [
        agent_for(root, read(), call("meet"), edit(c, c.upper()), tools=[meet]) for c in "abcd"
    ]
    async with trio.open_nursery() as nursery:
        for agent in agents:
            nursery.start_soon(agent, "Go")
    made = [not results_of(agent)[-1].is_error for agent in agents]
    assert any(made) and made == [c.isupper() for c in (root / "f").read_text()]


async def test_a_second_byte_order_mark_is_kept_too(root):
    (root / "f").write_bytes(2 * codecs.BOM_UTF8 + b"a")
    await results(root, [read(), edit("a", "b")])
    assert (root / "f").read_bytes() == 2 * codecs.BOM_UTF8 + b"b"


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "codec"),
    [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_BE, "utf-16-be")],
)
async def test_line_ends_the_mark_and_the_mode_are_kept(root, end, mark, codec):
    def saved(text):
        return mark + text.replace("\n", end).encode(codec)

    for name in "fg":
        (root / name).write_bytes(saved("é\nb\nc"))
        (root / name).chmod(0o751)
    calls = [read(), edit("é\nb", "à\n\nb"), edit("c", "c\nd"), read("g"), write("g", "x\ny\n")]
    seen, *_ = await results(root, calls)
    assert seen.text.endswith("]\n1\té\n2\tb\n3\tc")
    assert (root / "f").read_bytes() == saved("à\n\nb\nc\nd")
    assert (root / "g").read_bytes() == saved("x\ny\n")
    assert [(root / name).stat().st_mode & 0o7777 for name in os.listdir(root)] == [0o751] * 2


async def test_mixed_line_ends_and_bytes_of_another_encoding_stay(root):
    (root / "f").write_bytes(b"caf\xe9\r\na\nb\r\nc\rd\n")
    seen, _, refused = await results(root, [read(), edit("\na\nb\n", "\nA\nB\n"), edit("A", "é")])
    assert "]\n1\tcaf\\xe9\n" in seen.text and "not UTF-8" in refused.text
    assert (root / "f").read_bytes() == b"caf\xe9\r\nA\nB\r\nc\rd\n"


async def test_an_edit_must_match_once_unless_it_is_for_all(root):
    (root / "f").write_text("aaa x x")
    calls = [edit("aa", "b"), edit("x", "y"), edit("z", "y"), edit("", "y")]
    _, *refused, _ = await results(root, [read(), *calls, edit("x", r"\1", replace_all=True)])
    assert all(each.is_error for each in refused)
    assert (root / "f").read_text() == r"aaa \1 \1"


async def test_a_write_that_fails_leaves_the_file_as_it_was(root, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (root / "f").write_text("one")
    monkeypatch.setattr(os, "fsync", full)
    _, result = await results(root, [read(), edit("one", "two")])
    assert "No space left" in result.text
    assert (os.listdir(root), (root / "f").read_text()) == (["f"], "one")


async def test_what_is_wrong_with_a_path_or_a_file_goes_to_the_model(root):
    os.mkfifo(root / "pipe")
    (root / "loop").symlink_to("loop")
    (root / "binary").write_bytes(b"\0\1")
    (root / "fixed").touch(0o444)
    paths = ["pipe", "loop", "binary", "binary/x", ".", "", "a\0b", "x" * 5000]
    calls = [*map(read, paths), *map(write, paths), read("gone"), edit("a", "b", "no/folder")]
    calls += [read("fixed", offset=0), write("f", "\0"), call("search_files", pattern="(")]
    _, *refused = await results(root, [read("fixed"), write("fixed"), *calls])
    assert [each.text for each in refused if not each.is_error or len(each.text) > 600] == []
    assert sorted(os.listdir(root)) == ["binary", "fixed", "loop", "pipe"]


async def test_following_the_hints_gives_all_of_a_long_result(root):
    lines = [f"line {n} {'x' * 100}" for n in range(400)]
    (root / "f").write_text("\n".join(lines))
    for n in range(120):
        (root / f"{n:0200}").touch()

    async def everything(name, **arguments):
        rows, offset = [], 1
        while offset:
            [result] = await results(root, call(name, offset=int(offset), **arguments))
            assert len(result.text) < pages.PAGE + 100
            text, offset = re.fullmatch(
                r"(?s)(?:\['f', version \w+\]\n)?(.*?)(?:\n\[.*offset=(\d+)\.\])?", result.text
            ).groups()
            rows += text.split("\n")
        return rows

    assert await everything("read_file", path="f") == [f"{n}\t{x}" for n, x in enumerate(lines, 1)]
    found = await everything("search_files", pattern=r"^line \d*[0-4] ")
    assert found == [f"f:{n + 1}:{x}" for n, x in enumerate(lines) if n % 10 < 5]
    assert await everything("list_files") == sorted(os.listdir(root))


async def test_a_very_long_line_is_read_by_the_column(root):
    (root / "f").write_text("x" * 50_000 + "needle")
    start, found, rest = await results(
        root, [read(), call("search_files", pattern="needle"), read(limit=1, column=49_999)]
    )
    assert start.text.endswith("x[The line goes on: offset=1, limit=1, column=2001]")
    assert found.text.endswith("needle [from column 49901 of 50006]")
    assert rest.text.endswith("]\n1\txxneedle")


async def test_a_listing_takes_a_glob_and_stays_out_of_what_is_generated(root):
    for name in ("a.py", "src/b.py", "src/deep/c.py", "src/d.txt", "env/pyvenv.cfg", "env/e.py"):
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).touch()
    globs = ["*.py", "**/*.py", "src/**/*.py"]
    calls = [call("list_files", glob=glob) for glob in globs] + [call("list_files", path="env")]
    assert [each.text.split() for each in await results(root, calls)] == [
        ["a.py", "src/b.py", "src/deep/c.py"],
        ["a.py", "src/b.py", "src/deep/c.py"],
        ["src/b.py", "src/deep/c.py"],
        ["env/e.py", "env/pyvenv.cfg"],
    ]


async def test_a_pattern_that_would_take_for_ever_is_ended(root, monkeypatch):
    monkeypatch.setattr(pages, "SEARCH_SECONDS", 0.2)
    (root / "f").write_text("a" * 100)
    [result] = await results(root, call("search_files", pattern="(a+)+b"))
    assert "Simplify the pattern" in result.text


async def test_a_later_turn_of_a_chat_changes_what_an_earlier_one_saw(root, tmp_path):
    for name in "fgh":
        (root / name).write_text("one\n")
    first = [*map(read, "fgh"), edit("one", "two", "g"), edit("one", "two", "h"), write("i")]
    second = [edit("one", "three"), edit("two", "three", "./g"), write("h"), write("i", "three\n")]
    agent = agent_for(root, first, "Done.", second, "Done.", write("f"))
    chat = Store(tmp_path / "db").bind(agent, "chat")
    await chat.run("Go")
    (root / "h").write_text("one\n")  # the user takes that edit back
    await chat.run("Go on")
    assert [(root / name).read_text() for name in "fgi"] == ["three\n"] * 3
    assert "It has changed" in results_of(agent)[-2].text
    await agent("Another conversation")
    assert "You have not read it" in results_of(agent)[-1].text


async def test_an_interruption_lets_a_write_finish_and_the_model_is_told_so(root, monkeypatch):
    writing, may_finish = threading.Event(), threading.Event()
    monkeypatch.setattr(os, "fsync", lambda _: (writing.set(), may_finish.wait()))
    (root / "f").write_text("one")
    agent = agent_for(root, read(), edit("one", "two"), edit("two", "three"))
    async with agent.session("Go") as session, trio.open_nursery() as nursery:

        @nursery.start_soon
        async def steer():
            await trio.to_thread.run_sync(writing.wait)
            session.send("Wait.", interrupt=True)
            await trio.testing.wait_all_tasks_blocked()
            may_finish.set()

        async for _ in session:
            pass
    assert [each.text for each in results_of(agent) if each.is_error] == []
    assert (os.listdir(root), (root / "f").read_text()) == (["f"], "three")


async def test_bytes_of_another_encoding_can_be_given_as_they_are_shown(root):
    for name in "fg":
        (root / name).write_bytes(b"caf\xe9 = '\\xff'\n")
    (root / "both").write_bytes(b"\xe9 \\xe9")
    calls = [edit(r"caf\xe9 = '\xff'", r"th\xe9 = '\xff'"), write("g", r"th\xe9 = '\xff'" + "\n")]
    *_, refused = await results(
        root, [*map(read, ["f", "g", "both"]), *calls, write("both", r"\xe9")]
    )
    assert [(root / name).read_bytes() for name in "fg"] == [b"th\xe9 = '\\xff'\n"] * 2
    assert refused.is_error and (root / "both").read_bytes() == b"\xe9 \\xe9"


@pytest.mark.parametrize("change", [write("f", "new\na\nb\nc\n"), edit("a\nb\n", "new\na\nb\n")])
async def test_among_mixed_line_ends_a_line_that_stays_keeps_its_own(root, change):
    (root / "f").write_bytes(b"a\r\nb\nc\r\n")
    await results(root, [read(), change])
    assert (root / "f").read_bytes() == b"new\r\na\r\nb\nc\r\n"


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("**/tests/**/test_*.py", ["pkg/tests/test_a.py", "tests/unit/test_b.py"]),
        ("test_*.py", ["pkg/tests/test_a.py", "tests/unit/test_b.py"]),
        ("pkg/*.py", ["pkg/c.py"]),
        ("./*.py", ["e.py"]),
        ("{root}/pkg/*.py", ["pkg/c.py"]),
        ("tests/**", ["tests/unit/", "tests/unit/test_b.py"]),
    ],
)
async def test_a_star_stays_in_one_name_and_two_cross_any_folders(root, glob, expected):
    for name in ("pkg/tests/test_a.py", "tests/unit/test_b.py", "pkg/c.py", "test_x/d.py", "e.py"):
        (root / name).parent.mkdir(exist_ok=True, parents=True)
        (root / name).touch()
    [result] = await results(root, call("list_files", glob=glob.format(root=root)))
    assert [name for name in result.text.split() if name != "tests/"] == expected


async def test_a_pipe_is_never_opened_which_would_break_it_for_its_writer(root, monkeypatch):
    os.mkfifo(root / "pipe")
    opened, open = [], os.open
    monkeypatch.setattr(
        os, "open", lambda name, *a, **k: opened.append(name) or open(name, *a, **k)
    )
    await results(root, [read("pipe"), write("pipe"), call("search_files", pattern="a")])
    assert str(root) in opened and "pipe" not in opened


async def test_a_file_that_only_its_owner_may_write_is_not_replaced(root, monkeypatch):
    (root / "f").write_text("one")
    monkeypatch.setattr(os, "access", lambda name, mode, **_: mode != os.W_OK)
    _, result = await results(root, [read(), write()])
    assert "read-only" in result.text and (root / "f").read_text() == "one"


async def test_an_edit_does_not_reach_outside_through_a_hard_link(root, tmp_path):
    (tmp_path / "cached").write_text("one")
    (root / "f").hardlink_to(tmp_path / "cached")
    await results(root, [read(), edit("one", "two")])
    assert ((root / "f").read_text(), (tmp_path / "cached").read_text()) == ("two", "one")


async def test_credentials_under_the_root_are_hidden_with_no_sandbox_too(root, monkeypatch):
    monkeypatch.setenv("HOME", str(root))
    (root / ".ssh").mkdir()
    for name in (".ssh/key", ".netrc", "notes"):
        (root / name).write_text("invented")
    calls = [read(".netrc"), write(".ssh/authorized_keys"), write(".mcp.json")]
    *refused, allowed, found = await results(root, calls, call("search_files", pattern="invented"))
    assert all("is hidden" in each.text for each in refused) and not allowed.is_error
    assert found.text == "notes:1:invented"
    [named] = await results(root / ".ssh", read("key"))
    assert "invented" in named.text


async def test_a_tilde_is_the_home_folder(root, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    refused, _ = await results(root, [write("~/notes"), write("~/root/f")])
    assert "outside the workspace" in refused.text and os.listdir(root) == ["f"]


def test_a_loop_of_links_does_not_hide_where_a_path_leads(root, tmp_path):
    (root / "loop").symlink_to("loop")
    (root / "out").symlink_to(tmp_path)
    assert inside(root, "loop/../out") is None


async def test_a_search_says_that_nothing_matches_only_if_that_is_so(root):
    (root / "f").write_text("a\na\n")
    [result] = await results(root, call("search_files", pattern="a", offset=3))
    assert result.text == "[There is no match 3: there are 2.]"


async def test_an_edit_of_many_like_lines_takes_no_time_for_each_pair_of_them(root):
    (root / "f").write_text("0\n" * 100_000 + "1")  # minutes, if each line began a comparison
    await results(root, [read(), edit("0\n" * 50_000 + "1", "2")])
    assert (root / "f").read_text() == "0\n" * 50_000 + "2"
