"""Keeping a worktree's edits in the journal, so that a replay has them too.

The problem
-----------

A function that is retried or resumed runs again from the top, and so opens a new worktree. The
*calls* that it had finished (stages, tools and launches of a CLI) do not run again. Without help,
an agent would say "Fixed it" in a folder that it had never touched. The function's own *plain
code* does run again, and may do something else this time: a ``git pull`` brings newer commits.

How it works
------------

`EditLog` is a middleware around every call in the worktree's block. It reads the worktree's state
(see `GitState`) when plain code makes a call, and when a call ends. What changed between two
readings is a *step*. The journal gets the steps, and where among them each call began and ended.
A reading that finds no change starts no process (see `Watch`).

A replay goes through the list again. When a finished call is skipped, the steps up to its end are
redone, so plain code finds the folder as it did the first time. Before anything new happens, all
the rest are. But the steps of plain code that runs again are left out: it makes its own, and the
old ones would be made twice, or bring back what is out of date. A step that no longer fits ends
the run with a `ContinuationError`.

While calls overlap, nobody knows whose a change is. Such a step is always redone.

Two things can be missing after a long pause or a crash:

- Git's objects, since no branch holds them and ``git gc`` takes them after two weeks. So a step
  that changed only files is in the journal as a patch too.
- What a CLI did in a launch that was killed. It is rescued from the old folder if that has not been
  swept. Otherwise the CLI's session remembers edits that are gone, and so it gets a new session.
"""

from __future__ import annotations

import itertools
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from typing import Any, NoReturn, Self

import attrs
import cattrs
import trio

from trio_agents import Agent, CommandError, Context, ContinuationError, Middleware, ToolCall
from trio_agents._stages.stage import node_of
from trio_agents._values.requests import Delta, Emit, Reply, Request, Respond, SessionDelta
from trio_agents.coding._clis.runner import Cli
from trio_agents.coding._worktrees.changes import Patch, apply_in, patch_between
from trio_agents.coding._worktrees.git import PATIENCE, Git
from trio_agents.coding._worktrees.state import GitState, WorktreeFolder

MAX_NOTED_PATCHES = 1 << 20
"""In characters, for all steps together. Further work is kept only in the repository."""

# A file in git's directory. It names the runs, and the trees that the folder has had once it had
# caught up. So a folder whose process was killed in a replay is not taken for one with new work.
_REACHED = "trio-agents-reached"
_BLOCK = "block"  # the author of what the block's own plain code does
# A run is here once for each block around it that has taken it up, the outermost first.
_JOINED: ContextVar[tuple[Context, ...]] = ContextVar("runs in worktrees", default=())
_CONVERTER = cattrs.Converter(unstruct_collection_overrides={tuple: list})


@attrs.frozen
class Step:
    before: GitState
    after: GitState
    patch: Patch | None = None
    by: str | None = None
    """The key of the function whose plain code made it, if that is known."""

    def left_out(self) -> Step:
        """One that changes nothing, and keeps its place in the list."""
        return Step(self.before, self.before)


@attrs.define
class Edits:
    """What the journal keeps of one worktree."""

    path: str
    commit: str = attrs.field(validator=attrs.validators.matches_re("[0-9a-f]+"))
    """What the worktree started from."""
    last: GitState
    """How the folder was last seen."""
    steps: list[Step] = attrs.Factory(list)
    starts: dict[str, int] = attrs.Factory(dict)
    """By the key of a call that has not succeeded, how many steps came before it."""
    marks: dict[str, int] = attrs.Factory(dict)
    """By a call's key, how many steps there were when it ended."""
    tips: list[str] = attrs.Factory(list)
    """Each `GitState.tip` on a branch that was seen."""
    launches: list[str] = attrs.Factory(list)
    """The keys of the agents whose CLI is running, and so may have edits that no step has."""
    trees: list[str] = attrs.Factory(list)
    """From an older snapshot, until it has been seen whether a call had committed one of them."""

    @classmethod
    async def noted(cls, ctx: Context, name: str) -> Self | None:
        """What an earlier attempt of ``ctx`` left under ``name``."""
        data = ctx.noted(name)
        if data is None:
            return None
        try:
            return _CONVERTER.structure(_from_trees(data) if "states" in data else data, cls)
        except (cattrs.BaseValidationError, LookupError, TypeError) as error:
            await give_up(
                f"What this snapshot has of a worktree is damaged ({error}). Start a new run."
            )


async def give_up(reason: str) -> NoReturn:
    """End the whole run, since a ``retry`` or a ``catch`` would go on without the edits."""
    ctx = Context.current()
    assert ctx is not None
    await ctx.abort(ContinuationError(reason))


def _from_trees(data: dict[str, Any]) -> dict[str, Any]:
    """Older snapshots have a list of trees, and one patch for all of the work."""
    states = [{"files": tree, "head": data["commit"]} for tree in data["states"]]
    steps = []
    patch = data["patch"]
    for before, after in itertools.pairwise(states):
        steps.append({"before": before, "after": after, "patch": patch})
        patch = patch and {"files": [], "text": ""}
    return {**data, "steps": steps, "last": states[-1], "trees": data["states"][1:]}


async def rescue(run_id: str | None, earlier: Edits | None, left: Git) -> bool:
    """If a killed process had ``left`` for this block, add what its CLI did to ``earlier``.

    Say whether to spare the folder, for another block of this run that is about to look.
    """
    try:
        reached = left.read_own(_REACHED).split()
    except CommandError:
        return False
    if earlier is None or earlier.path != str(left.folder):
        return run_id in reached
    if earlier.launches and earlier.last.files in reached:
        now = await WorktreeFolder(left).read()
        earlier.steps.append(Step(earlier.last, now))
        earlier.tips.append(now.tip)
        earlier.launches = []
    return False


class EditLog(Middleware):
    """Keeps one worktree's edits in the journal."""

    def __init__(self, folder: WorktreeFolder, edits: Edits, *, is_in_stage: bool) -> None:
        self.is_open = True
        self._folder = folder
        self._edits = edits
        self._is_in_stage = is_in_stage
        # Whose records get the notes, and under what name: the stage that the block is in, and the
        # runs that start inside it.
        self._holders: dict[Context, str] = {}
        self._calls: list[tuple[Context, bool]] = []  # each open one, and whether it is a function
        self._at = 0  # how many of the steps the folder has had
        self._lock = trio.Lock()

    def join(self, holder: Context, name: str, earlier: Edits | None) -> None:
        """Keep notes in the record of ``holder``, going on from those that it had."""
        edits = self._edits
        if earlier is not None:
            had = set(edits.steps)  # a run may resume in the block that it paused in
            if not had.issuperset(earlier.steps):
                offset = len(edits.steps)
                edits.steps += [step.left_out() if step in had else step for step in earlier.steps]
                edits.starts |= {key: offset + at for key, at in earlier.starts.items()}
                edits.marks |= {key: offset + at for key, at in earlier.marks.items()}
            edits.launches += [key for key in earlier.launches if key not in edits.launches]
            edits.tips += [tip for tip in earlier.tips if tip not in edits.tips]
            edits.trees += earlier.trees
        self._holders[holder] = name
        self._note()

    async def aclose(self) -> None:
        """Once this returns, the folder is no longer looked at."""
        self.is_open = False
        with trio.move_on_after(PATIENCE, shield=True), suppress(CommandError):
            async with self._lock:
                if branch := self._edits.last.branch:  # plain code may have committed to it since
                    self._edits.tips.append(f"{branch} {await self._folder.git.find(branch)}")
                    self._note()

    # The hooks

    async def stage(
        self, ctx: Context, input: object, proceed: Callable[[object], Awaitable[object]]
    ) -> object:
        is_root = len(ctx.path) == 1 and self.is_open
        if is_root:  # the block is around the whole run
            name = f"worktree around {_JOINED.get().count(ctx)}"
            self.join(ctx, name, await Edits.noted(ctx, name))
            token = _JOINED.set((*_JOINED.get(), ctx))
        try:
            is_function = not (isinstance(ctx.stage, Agent) or node_of(ctx.stage).parts)
            async with self._around(ctx, is_function):
                return await proceed(input)
        finally:
            if is_root:
                _JOINED.reset(token)
                del self._holders[ctx]

    async def tool(
        self, ctx: Context, call: ToolCall, proceed: Callable[[ToolCall], Awaitable[object]]
    ) -> object:
        async with self._around(ctx, is_function=True):
            return await proceed(call)

    async def respond(self, ctx: Context, request: Request, emit: Emit, proceed: Respond) -> Reply:
        async with self._alone():
            await self._catch_up(len(self._edits.steps))
        await self._check_commits()
        if not isinstance(request.model, Cli) or not self.is_open:
            return await proceed(request, emit)
        key = ctx.idempotency_key
        launches = self._edits.launches
        is_stale = key in launches  # it was killed, and its edits were lost
        if is_stale:
            request = attrs.evolve(request, continuation=request.continuation.portable())
        else:
            launches.append(key)
        self._note_reached()

        async def watch(delta: Delta) -> None:
            nonlocal is_stale
            if isinstance(delta, SessionDelta):  # the new session takes the place of the old
                is_stale = False
            await emit(delta)

        try:
            return await proceed(request, watch)
        finally:
            await self._save()  # however it ended, its session may be resumed
            if not is_stale:
                launches.remove(key)
                self._note()

    async def replayed(self, key: str) -> None:
        async with self._alone():
            await self._catch_up(self._edits.marks.get(key, 0))

    # Calls

    @asynccontextmanager
    async def _around(self, ctx: Context, is_function: bool) -> AsyncIterator[None]:
        key = ctx.idempotency_key
        async with self._alone():
            if not self._calls or self._author() is not None:
                await self._read(self._author())
            steps = self._edits.steps
            for at in range(self._at, len(steps)):
                if steps[at].by == key:
                    steps[at] = steps[at].left_out()
            await self._catch_up(self._start_of(ctx, is_function))
            self._edits.starts.setdefault(key, self._at)
            self._note()
            self._calls.append((ctx, is_function))
        try:
            if is_function and not ctx.is_replay:
                await self._check_commits()
            yield
        except Exception:  # an error is journalled too, if it is caught
            await self._save(key, by=self._author())
            raise
        else:
            self._edits.starts.pop(key, None)
            await self._save(key)
        finally:
            self._calls.remove((ctx, is_function))

    def _start_of(self, ctx: Context, is_function: bool) -> int:
        """How many steps the folder must have had when this call begins."""
        edits = self._edits
        end = len(edits.steps)
        if isinstance(ctx.stage, Agent) and not is_function:  # a tool has its agent's stage
            # It goes on from where it stood, which may be in a tool that will run again.
            begun = {ctx.idempotency_key, *(call.idempotency_key for call, _ in self._calls)}
            unfinished = [key for key in edits.starts if edits.marks.get(key, end) == end]
            return min((edits.starts[key] for key in unfinished if key not in begun), default=end)
        # Older snapshots have no starts. What is about to replay calls of its own must wait.
        return edits.starts.get(ctx.idempotency_key, 0 if ctx.is_replay else end)

    def _author(self) -> str | None:
        """The function whose plain code has been running, unless that could be anyone's."""
        if not self._calls:
            # Around a run, nothing says that a later block will do the same again.
            return _BLOCK if self._is_in_stage else None
        for outer, inner in itertools.pairwise(call.path for call, _ in self._calls):
            if inner[:-1][: len(outer)] != outer:
                return None
        innermost, is_function = self._calls[-1]
        return innermost.idempotency_key if is_function else None

    # Steps

    @asynccontextmanager
    async def _alone(self) -> AsyncIterator[None]:
        """A cancellation must not leave half a step, nor lose the result of work that is done."""
        with trio.fail_after(PATIENCE, shield=True):
            async with self._lock:
                yield

    async def _save(self, key: str | None = None, by: str | None = None) -> None:
        async with self._alone():
            await self._catch_up(len(self._edits.steps))
            await self._read(by)
            if key is not None and self._at:
                self._edits.marks[key] = self._at
            self._note_reached()

    async def _read(self, by: str | None) -> None:
        """Make a step of what has changed since the last reading."""
        if not self.is_open:  # a call from another task has outlasted the block
            return
        edits = self._edits
        before = edits.last
        after = await self._folder.read()
        if after != before and by != _BLOCK:  # which runs again in any replay
            edits.steps.insert(self._at, Step(before, after, await self._patch(before, after), by))
            if self._at + 1 < len(edits.steps):
                for places in (edits.starts, edits.marks):
                    places.update({key: at + 1 for key, at in places.items() if at > self._at})
            self._at += 1
        edits.last = after
        if after.branch and after.tip not in edits.tips:
            edits.tips.append(after.tip)

    async def _patch(self, before: GitState, after: GitState) -> Patch | None:
        if attrs.evolve(before, files=after.files) != after:
            return None
        patch = await patch_between(self._folder.git, before.files, after.files)
        noted = sum(len(step.patch.text) for step in self._edits.steps if step.patch)
        return patch if noted + len(patch.text) <= MAX_NOTED_PATCHES else None

    async def _catch_up(self, end: int) -> None:
        """Redo the steps up to there."""
        due = self._edits.steps[self._at : end]
        if not due or not self.is_open:
            return
        await self._read(self._author())
        try:
            for steps in _unbroken(due):
                await self._redo(steps)
                self._edits.last = await self._folder.read()
        except CommandError as error:
            await give_up(
                f"The edits that this run had made in its worktree cannot be put back. {error}"
                "\nResume it in the repository as it was, or start a new run. What may come "
                "out differently each time, such as a `git pull`, belongs in a stage."
            )
        self._at += len(due)

    async def _check_commits(self) -> None:
        """Before anything new happens, see that an older snapshot has not lost a commit.

        It has the files alone. By now plain code has made its own commits again, so one with this
        run's work that is still missing was made by a call, which will not be repeated.
        """
        if self._edits.trees and self.is_open:
            head = await self._folder.git.find("HEAD") or ""
            if commit := await self._folder.lost_commit(head, self._edits.trees):
                await give_up(
                    f"This run seems to have made the commit {commit:.12} in its worktree, and its "
                    "snapshot is from a release that kept only files. Start a new run, which can "
                    "take that commit as its base=."
                )
            self._edits.trees = []

    async def _redo(self, steps: list[Step]) -> None:
        git = self._folder.git
        before = steps[0].before
        after = steps[-1].after
        if await git.has([*before.objects, *after.objects]):
            await self._folder.redo(before, after, self._edits.last, self._edits.tips)
            return
        now = self._edits.last
        if not before.index and now.head == before.head and steps[0].patch:
            # An older snapshot's patch has what plain code has just written again.
            await git.step(now.files, now.head, only=steps[0].patch.files)
        for step in steps:
            if step.patch is None:
                raise CommandError("This repository no longer has them.")
            await apply_in(git, step.patch)

    # Notes

    def _note_reached(self) -> None:
        """`_note`, when the folder has caught up."""
        if self.is_open:
            runs = [holder.run_id for holder in self._holders]
            self._folder.git.add_to_own(_REACHED, " ".join([*runs, self._edits.last.files, "\n"]))
            self._note()

    def _note(self) -> None:
        data = _CONVERTER.unstructure(self._edits) if self._holders else None
        for holder, name in self._holders.items():
            holder.note(name, data)


def _unbroken(steps: list[Step]) -> list[list[Step]]:
    """Steps that follow each other with nothing between can be redone as one."""
    groups: list[list[Step]] = []
    for step in steps:
        if groups and groups[-1][-1].after == step.before != step.after:
            groups[-1].append(step)
        elif step.before != step.after:
            groups.append([step])
    return groups
