import errno
import os
import shutil
import tempfile

import pytest
import trio

from tests.coding.repos import files, leftovers, sh
from tests.support.procs import needs_sandbox
from trio_agents import CommandError, CompositionError, first_of, stage
from trio_agents.coding import Patch, worktree
from trio_agents.coding._worktrees import git as _git
from trio_agents.processes import Sandbox, run_command

pytestmark = pytest.mark.usefixtures("no_keeper")

ODD_SETTINGS = """
[diff]
noprefix = true
mnemonicPrefix = true
external = false
context = 0
renames = false
suppressBlankEmpty = true
[color]
ui = always
[core]
ignoreStat = true
quotePath = false
splitIndex = true
fsmonitor = touch ~/ran
[status]
showUntrackedFiles = no
[apply]
whitespace = error
"""
HOOKS = "post-checkout pre-commit post-index-change reference-transaction"
USERS_STATE = "cksum .git/index; git stash list; git for-each-ref; git rev-parse HEAD"


async def test_a_patch_has_all_the_work_and_the_user_has_none_until_it_is_applied(repo):
    sh(repo, "mkdir sub; seq 50 > sub/long; echo x > gone; printf 'caf\\351\\n' > latin")
    sh(repo, "git add .; git commit -qm 2; echo stashed > code; git stash -q")
    sh(repo, "echo staged > code; git add code; echo unstaged >> code; echo new > untracked")
    sh(repo, "echo kept > tracked.log; git add -f tracked.log; echo no > ignored.log")
    sh(
        repo,
        f"for h in {HOOKS}; do echo 'touch ~/ran' > .git/hooks/$h; done; chmod +x .git/hooks/*",
    )
    with open(repo.with_name(".gitconfig"), "a") as settings:  # noqa: ASYNC230
        settings.write(ODD_SETTINGS)
    before, state = files(repo), sh(repo, USERS_STATE)

    async with worktree(repo / "sub") as tree:
        assert files(tree.path) == {k: v for k, v in before.items() if k != "ignored.log"}
        assert await tree.diff() == Patch([], "")
        git = "git -c core.hooksPath=/dev/null -c core.fsmonitor=false"
        sh(tree.path, f"echo 1 > forced.log; {git} add -f forced.log; {git} commit -qm mine")
        sh(tree.path, "echo 2 >> forced.log; mv sub/long moved; rm gone; chmod +x untracked")
        sh(
            tree.path,
            "printf 'edited \\r\\n' >> code; printf '\\0\\377' > 'é \"bin\"'; ln -s code link",
        )
        sh(tree.path, "printf '\\351\\n' >> latin; : > empty; echo no > build.log")
        after = files(tree.path)
        patch = await tree.diff()
    assert leftovers(repo) == []
    assert (files(repo), sh(repo, USERS_STATE)) == (before, state)
    assert set(patch.files) == {
        *("code", "empty", "forced.log", "gone", "latin", "link", "moved", "sub/long"),
        *("untracked", 'é "bin"'),
    }
    assert b"rename to moved" in patch.text.encode()  # which a stray byte would not survive

    await patch.apply(repo / "sub")
    del after["build.log"]
    assert files(repo) == after | {"ignored.log": before["ignored.log"]}
    assert sh(repo, USERS_STATE) == state
    assert not repo.with_name("ran").exists()
    with pytest.raises(trio.ClosedResourceError, match="inside its"):
        await tree.diff()


async def test_a_base_and_a_path_of_ones_own(repo):
    sh(repo, "git tag first; echo new > code; git commit -qam 2; echo dirty > code")
    async with worktree(repo, base="first", path=repo / "trees/one") as tree:
        assert (tree.path, (tree.path / "code").read_text()) == (repo / "trees/one", "old\n")
        async with worktree(repo) as other:  # to which the first is no uncommitted work
            assert sorted(files(other.path)) == [".gitignore", "code"]
            assert (await other.diff()).files == ()
    assert not tree.path.exists()


async def test_a_repository_with_no_commit_or_a_sparse_checkout(repo):
    sh(repo, "mkdir a b; echo a > a/a; echo b > b/b; git add .; git commit -qm 2")
    sh(repo, "git sparse-checkout set a; git update-index --assume-unchanged code; echo new > code")
    async with worktree(repo) as tree:
        assert sh(tree.path, "cat */* code") == "a\nnew\n"
    shutil.rmtree(repo / ".git")
    repo.with_name(".gitconfig").write_text("[user]\nuseConfigOnly = true\n")  # and has no name
    sh(repo, "git init -q")
    async with worktree(repo) as tree:
        assert files(tree.path) == files(repo)


async def test_a_patch_is_applied_whole_or_not_at_all(repo):
    async with worktree(repo) as tree:
        sh(tree.path, "echo new > code; mkdir a z; echo a > a/a; echo z > z/z; rm .gitignore")
        patch = await tree.diff()
    # The second passes git's own check, and fails when all else has been written.
    for conflict, name in [("echo theirs > code", "code"), ("echo old > code; : > z", "z/z")]:
        sh(repo, conflict)
        before, inode = files(repo), (repo / "code").stat().st_ino
        with pytest.raises(CommandError, match=f"(?s)nothing was changed.*{name}"):
            await patch.apply(repo)
        assert files(repo) == before
        assert (repo / "code").stat().st_ino == inode  # for a program that has it open
        assert not (repo / "a").exists()


async def test_files_that_cannot_be_put_back_are_kept_and_the_error_says_where(repo, monkeypatch):
    def full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    async with worktree(repo) as tree:
        sh(tree.path, "echo new > code; mkdir z; echo z > z/z")
        patch = await tree.diff()
    sh(repo, ": > z")
    monkeypatch.setattr(os, "replace", full)
    with pytest.raises(CommandError, match="No space left") as raised:
        await patch.apply(repo)
    [copy] = repo.glob("trio-agents-backup-*/files/code")
    assert (copy.read_text(), str(copy.parent) in str(raised.value)) == ("old\n", True)


async def test_a_disk_that_cannot_be_written_gives_a_typed_error(repo):
    async with worktree(repo) as tree:
        (repo / ".git/worktrees" / tree.path.name / "trio-agents-reached").mkdir()
        with pytest.raises(CommandError, match="cannot be written"):
            await stage(str.upper)("Go")
        with pytest.MonkeyPatch.context() as patched:
            patched.setattr(tempfile, "tempdir", str(repo / "absent"))
            with pytest.raises(CommandError, match="absent"):
                async with worktree(repo):
                    pass
            assert (await tree.diff()).files == ()  # whose scratch files go with the worktree


async def test_another_encoding_goes_as_binary_beside_a_rename_that_only_text_shows(repo):
    sh(repo, r"seq 9 | while read n; do printf '%s\r\n' $n; done > a; printf '\351\n' > latin.py")
    sh(repo, "echo '*.py diff=python' > .gitattributes")
    async with worktree(repo) as tree:
        sh(tree.path, r"mv a b; printf '%s0\r\n' 1 2 3 4 >> b; echo 1 >> latin.py; echo 1 > new")
        after, patch = files(tree.path), await tree.diff()
    assert b"+++ b/new" in patch.text.encode()
    await patch.apply(repo)
    assert files(repo) == after


async def test_work_that_no_patch_can_hold_is_an_error(repo, monkeypatch):
    head = sh(repo, "git rev-parse HEAD").strip()
    sh(repo, f"mkdir module; git update-index --add --cacheinfo 160000,{head},module")
    async with worktree(repo) as tree:
        for name, work in [("module", ": > module/a"), ("inner", "git init -q inner; : > inner/a")]:
            sh(tree.path, work)
            with pytest.raises(CommandError, match=f"'{name}', which is a repository of its own"):
                await tree.diff()
            (tree.path / name / "a").unlink()
        sh(tree.path, "rm -rf inner; seq 1000 > big")
        monkeypatch.setattr(_git, "MAX_OUTPUT", 1000)
        with pytest.raises(CommandError, match="more than 1,000 bytes"):
            await tree.diff()


async def test_a_loser_leaves_nothing_whatever_it_did_to_its_folder(repo):
    started = trio.Event()

    @stage
    async def loser(task: str) -> Patch:
        async with worktree(repo) as tree:
            sh(tree.path, "rm .git; mkdir -p shut/in; : > shut/in/a; chmod 500 shut/in shut")
            assert (await tree.diff()).files == ("shut/in/a",)
            started.set()
            await trio.sleep_forever()

    @stage
    async def winner(task: str) -> Patch:
        async with worktree(repo) as tree:
            await started.wait()
            (tree.path / "code").write_text(task)
            return await tree.diff()

    assert (await first_of(loser, winner)("won")).files == ("code",)
    assert leftovers(repo) == []


@needs_sandbox
async def test_git_can_read_in_a_sandboxed_worktree_but_cannot_be_redirected(repo):
    async with worktree(repo) as tree:
        script = (
            "echo new > code; git log --format=%s; git status --short; ! git add code && ! rm .git"
        )
        done = await run_command(script, cwd=tree.path, sandbox=Sandbox(write=[tree.path]))
        assert done.stdout == b"1\n M code\n"
        assert (await tree.diff()).files == ("code",)


async def test_bad_arguments_are_refused_and_lose_nothing(repo):
    for options, kind, message in [
        ({"repo": repo.with_name("temp")}, CommandError, "not a git repository"),
        ({"repo": repo / "absent"}, CommandError, "there is no folder"),
        ({"repo": repo, "base": "absent"}, CommandError, "has no commit 'absent'"),
        ({"repo": repo, "base": "--force"}, CompositionError, "base="),
        ({"repo": repo, "path": repo}, CommandError, "in use"),
    ]:
        with pytest.raises(kind, match=message):
            async with worktree(**options):
                pass
    assert (repo / "code").exists()
    assert leftovers(repo) == []
