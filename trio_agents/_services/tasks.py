"""The tasks that a block's requests share, their errors, and the cleaning up after them."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

import trio

from trio_agents._nursery import open_nursery
from trio_agents._values.errors import AgentError, CompositionError

logger = logging.getLogger("trio_agents.middleware")

CLEANUP_SECONDS = 10.0

MUST_WAIT = contextvars.ContextVar("must wait for jobs", default=False)
"""A server sets it for its runs. Their callers cannot come back for a job, so ``wait=False`` would
leave it running, and its results unread."""


class SharedTasks:
    """The tasks of one block. Many requests wait on each, so none belongs to a request.

    A cancellation from outside does not reach them. They are cancelled once the block's body has
    ended, when it is known which runs have paused, and so what must be spared.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._context = contextvars.copy_context()
        self._token = trio.lowlevel.current_trio_token()
        self._nursery: trio.Nursery | None = None

    @contextlib.asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        scope = trio.CancelScope(shield=True)
        async with open_nursery() as nursery:
            try:
                # Cancelled, `start` would wait for the shielded task to end, which is never.
                with trio.CancelScope(shield=True):
                    await nursery.start(self._host, scope)
                await trio.lowlevel.checkpoint_if_cancelled()
                yield
            finally:
                self._nursery = None
                scope.cancel()

    async def _host(self, scope: trio.CancelScope, task_status: trio.TaskStatus[None]) -> None:
        with scope:
            async with open_nursery() as self._nursery:
                task_status.started()
                await trio.sleep_forever()

    def check_open(self) -> None:
        if self._nursery is None:
            raise self.closed()
        if trio.lowlevel.current_trio_token() is not self._token:
            raise CompositionError(
                f"This {self._name} block belongs to another trio.run(). Open one in this."
            )

    def closed(self) -> CompositionError:
        return CompositionError(
            f"The {self._name} block has ended. Run the flow inside its `async with`."
        )

    def start(self, function: Callable[[], Awaitable[None]]) -> None:
        self.check_open()
        assert self._nursery is not None
        # In the caller's context, the task would seem to be part of the caller's run.
        self._context.run(self._nursery.start_soon, function)


@contextlib.contextmanager
def cleaning_up(failure: Callable[[], str]) -> Iterator[None]:
    """A shielded, bounded block. If it fails, ``failure()`` is logged, and nothing is raised."""
    with trio.move_on_after(CLEANUP_SECONDS, shield=True) as scope:
        try:
            yield
        except Exception as error:  # an `api_key` function may raise anything
            logger.warning("%s: %s", failure(), error)
    if scope.cancelled_caught:
        logger.warning("%s: there was no answer in %g s.", failure(), CLEANUP_SECONDS)


def mark_unsent(error: BaseException) -> None:
    """Have the request that ends with ``error`` given back to its budget, and not counted."""
    vars(error)["was_sent"] = False


def own_copy(error: Exception) -> Exception:
    """``error`` for one of the many that wait for it. Each agent marks its error as its own."""
    if not isinstance(error, AgentError):
        return error
    twin = copy.copy(error)
    twin.__cause__ = error.__cause__
    return twin
