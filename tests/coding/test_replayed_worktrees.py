"""A run that is paused, retried or killed inside a worktree's block keeps all of its work."""

import asyncio
import json
from pathlib import Path

import pytest
import trio

from tests.coding.repos import added, approved, gate, leftovers, pausing_model, script, sh, writer
from trio_agents import (
    Context,
    ContinuationError,
    Middleware,
    Snapshot,
    aio,
    stage,
)
from trio_agents.coding import Patch, worktree

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_keeper")]


async def test_a_replay_sees_the_folder_as_the_first_attempt_did(repo):
    model, paths, reviewed = pausing_model(), [], []

    @stage
    async def review(patch: Patch) -> Patch:
        reviewed.append(patch)
        return patch

    @stage
    async def attempt(task: str) -> Patch:
        async with worktree(repo) as tree:
            paths.append(tree.path)
            (tree.path / "a").write_text("plain code\n")  # which runs again
            await stage(lambda _: sh(tree.path, "rm code; echo stage >> a"), name="edit")(task)
            assert added(await review(await tree.diff())) == ["plain code", "stage"]
            await writer(tree, model)(task)
            return await tree.diff()

    sh(repo, "echo then > dirty")
    snapshot = await approved(attempt("Go"))
    assert leftovers(repo) == []
    sh(repo, "echo since > dirty")
    patch = await attempt(snapshot)
    assert patch.files == ("a", "code")
    assert added(patch) == ["plain code", "stage", "agent", "agent"]
    assert (len(reviewed), paths[0]) == (1, paths[1])


class TryAgain(Middleware):
    async def stage(self, ctx, input, proceed):
        try:
            return await proceed(input)
        except OSError:
            return await proceed(input)


@pytest.mark.parametrize("by_middleware", [False, True])
async def test_a_retry_has_the_edits_of_a_finished_cli(claude, repo, by_middleware):
    agent = claude.agent(["echo fixed > code", *claude.answer("Fixed")])
    failures = [OSError("flaky")]

    @stage
    async def attempt(task: str) -> Patch:
        async with worktree(repo) as tree:
            await agent.replace(cwd=tree.path)(task)
            if failures:
                raise failures.pop()
            return await tree.diff()

    if by_middleware:
        patch = (await attempt.run("Go", middleware=[TryAgain()])).output
    else:
        patch = await attempt.retry(2, on=OSError)("Go")
    assert (added(patch), len(claude.launches)) == (["fixed"], 1)


async def test_blocks_that_concurrent_tasks_opened_are_not_guessed_at(repo):
    async def work():
        async with worktree(repo):
            pass

    @stage
    async def both(task: str) -> None:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(work)
            nursery.start_soon(work)
        raise OSError("flaky")

    with pytest.raises(ContinuationError, match="a stage of its own"):
        await both.retry(2, on=OSError)("Go")


async def test_a_commit_and_the_index_come_back_with_the_files(repo):
    pause = gate()

    @stage
    async def attempt(task: str) -> str:
        async with worktree(repo) as tree:
            await script(tree, "echo fix > code; git commit -qam fix; echo 1 > a; git add a; : > a")
            await pause(task)
            return sh(tree.path, "git push -q . HEAD:refs/heads/out; git status --short")

    assert await attempt(await approved(attempt("Go"))) == "AM a\n"
    assert sh(repo, "git show out:code") == "fix\n"


@pytest.mark.parametrize("edited", ["mine", "code"])
async def test_a_replay_does_not_overwrite_what_was_pushed_meanwhile(repo, edited):
    pause = gate()

    @stage
    async def attempt(task: str) -> str:
        async with worktree(repo, base="HEAD~") as tree:
            sh(tree.path, "git rebase -q upstream")
            await script(tree, f"echo stage >> {edited}")
            await pause(task)
            return sh(tree.path, "cat code mine")

    sh(repo, "git checkout -qb upstream; echo first > code; git commit -qam 2")
    snapshot = await approved(attempt("Go"))
    sh(repo, "echo theirs > code; git commit -qam 3")
    if edited == "mine":
        assert await attempt(snapshot) == "theirs\nstage\n"
    else:
        with pytest.raises(ContinuationError, match="'code' is not as it was"):
            await attempt(snapshot)


async def test_a_replay_does_not_apply_a_patch_twice(repo):
    pause = gate()
    patch = Patch(["new"], "diff --git a/new b/new\nnew file mode 100644\n")

    @stage
    async def attempt(task: str) -> None:
        await patch.apply(repo)
        async with worktree(repo, base="HEAD") as tree:
            await patch.apply(tree.path)  # which a replay makes anew
            await pause(task)
            assert (tree.path / "new").exists()

    await attempt(await approved(attempt("Go")))
    assert (repo / "new").exists()


def stored_flow(repo):
    """The flow of ``stored/worktree-1.json``, in a repository whose ids are always the same."""
    dates = "GIT_AUTHOR_DATE='1000000000 +0000' GIT_COMMITTER_DATE='1000000000 +0000'"
    sh(repo, f"{dates} git commit -q --amend --reset-author --no-edit")
    model = pausing_model()

    @stage
    async def attempt(task: str) -> Patch:
        async with worktree(repo, path=repo.with_name("tree")) as tree:
            (tree.path / "b").write_text("plain code\n")
            await script(tree, "echo stage >> b")
            await writer(tree, model)(task)
            return await tree.diff()

    return attempt


@pytest.mark.parametrize("has_objects", [True, False])
async def test_a_snapshot_that_has_only_trees_still_resumes(repo, has_objects):
    attempt = stored_flow(repo)
    await approved(attempt("Go"))  # which leaves the trees that the snapshot names
    sh(repo, "" if has_objects else "git prune")
    data = json.loads(await trio.Path(Path(__file__).parent, "stored/worktree-1.json").read_text())
    snapshot = Snapshot.from_jsonable(data)
    patch = await attempt(snapshot.approve(snapshot.pending[0].id))
    assert added(patch) == ["agent", "agent", "plain code", "stage"]


def with_only_trees(snapshot):
    """``snapshot``, with its worktree in the form of ``stored/worktree-1.json``."""
    data = snapshot.to_jsonable()
    notes = data["journal"][0]["notes"]
    edits = notes["worktree 0"]
    trees = [edits["steps"][0]["before"]["files"], edits["last"]["files"]]
    kept = {key: edits[key] for key in ("path", "commit", "marks", "launches")}
    notes["worktree 0"] = {**kept, "states": trees, "patch": None}
    return Snapshot.from_jsonable(data)


@pytest.mark.parametrize(
    ("in_a_stage", "in_plain_code"),
    [
        ("git commit -qam fix", ""),
        ("git switch -qc fix; git commit -qam fix; : > uncommitted", ""),
        ("", "git commit -qam fix"),
    ],
)
async def test_a_snapshot_that_has_only_trees_loses_no_commit(repo, in_a_stage, in_plain_code):
    pause = gate()

    @stage
    async def attempt(task: str) -> str:
        async with worktree(repo) as tree:
            await script(tree, f"echo fix > code; {in_a_stage}")
            sh(tree.path, in_plain_code)
            await pause(task)
            return sh(tree.path, "git show HEAD:code")

    snapshot = with_only_trees(await approved(attempt("Go")))
    if in_plain_code:
        assert await attempt(snapshot) == "fix\n"
    else:
        with pytest.raises(ContinuationError, match="made the commit"):
            await attempt(snapshot)


async def test_nested_blocks_keep_their_own_commits_across_a_question(repo):
    @stage
    async def attempt(task: str, ctx: Context) -> str:
        async with worktree(repo) as outer:
            await script(outer, "echo outer >> code; git commit -qam outer")
            async with worktree(outer.path) as inner:
                await script(inner, "echo inner >> code; git commit -qam inner")
                assert await ctx.ask("Push?", bool)
                return "".join(
                    sh(t.path, "git show HEAD:code; git status -s") for t in (outer, inner)
                )

    assert (await attempt(await approved(attempt("Go")))).split() == [
        *("old", "outer"),
        *("old", "outer", "inner"),
    ]
    assert leftovers(repo) == []


async def test_a_question_in_one_of_two_stages_that_have_a_worktree_each(repo):
    def worker(name):
        async def work(task: str, ctx: Context) -> list[str]:
            async with worktree(repo) as tree:

                async def edit(task: str, ctx: Context) -> None:
                    sh(tree.path, "echo plain >> code")  # which runs again
                    if name == "asks":
                        await ctx.ask("Go on?", bool)

                await script(tree, f"echo {name} >> code")
                await stage(edit)(task)
                return added(await tree.diff())

        return stage(work, name=name)

    both = worker("asks") / worker("works")
    assert list(await both(await approved(both("Go")))) == [["asks", "plain"], ["works", "plain"]]
    assert leftovers(repo) == []


async def test_two_blocks_around_a_run_each_get_their_own_edits_back(repo):
    pause = gate()

    async def attempt(given):
        async with worktree(repo) as one, worktree(repo) as two:

            @stage
            async def work(task: str) -> list[str]:
                await script(one, "echo one > code")
                await script(two, "echo two > code")
                await pause(task)
                return [*added(await one.diff()), *added(await two.diff())]

            return await work(given)

    assert await attempt(await approved(attempt("Go"))) == ["one", "two"]


def test_a_block_that_asyncio_holds_around_a_run_gets_its_edits_back(repo):
    pause = gate()

    async def attempt(given):
        async with aio.enter(worktree(repo)) as tree:

            @stage
            async def work(task: str) -> str:
                await script(tree, "echo fix > code; git commit -qam fix")
                await pause(task)
                return sh(tree.path, "git show HEAD:code")

            return (await aio.run(work, given)).output

    async def main():
        return await attempt(await approved(attempt("Go")))

    assert asyncio.run(main()) == "fix\n"
    assert leftovers(repo) == []
