"""A flow as a Temporal activity, which another worker can go on with."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import json
from collections.abc import Awaitable, Callable, Iterable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast

import attrs
import trio

from trio_agents import (
    Budget,
    Middleware,
    PendingCall,
    Result,
    RunOptions,
    RunPaused,
    Snapshot,
    aio,
)
from trio_agents._convert import jsontext
from trio_agents._convert.jsonable import Invalid, jsonable
from trio_agents._convert.strict import STRICT, structure
from trio_agents._extras import needs_extra
from trio_agents._stages.stage import Stage, checked_options, node_of, nodes_of
from trio_agents._values import checks, errors
from trio_agents._values.errors import AllFailed, CompositionError, ContinuationError, ProviderError

with needs_extra("temporal"):
    import temporalio.activity
    from temporalio.client import AsyncActivityCancelledError, AsyncActivityHandle
    from temporalio.converter import ActivitySerializationContext
    from temporalio.exceptions import ApplicationError

if TYPE_CHECKING:
    from trio_agents.store import Bound, Store

__all__ = ["activity"]

T = TypeVar("T")
_Decisions: TypeAlias = dict[str, bool | str | dict[str, Any]]

_BEAT_SECONDS = 1.0
_CLAIM_SECONDS = 1.0
# Temporal retries for ever by default, and another attempt would only meet these again.
_FINAL = (errors.BudgetExceeded, CompositionError, ContinuationError, errors.OutputError)


def activity(
    flow: Stage[Any, Any],
    *,
    store: Store | None = None,
    name: str | None = None,
    budget: Budget | None = None,
    middleware: Iterable[Middleware] = (),
    approver: Callable[[PendingCall], object] | None = None,
    max_payload: int = 2_000_000,
) -> Callable[[Any], Awaitable[dict[str, Any]]]:
    """An activity that runs ``flow`` under Trio, for ``Worker(activities=[...])``.

    It takes ``{"input": ...}``, or ``{"snapshot": ..., "decisions": {call_id: ...}}`` to resume.
    It returns ``status`` (``"completed"`` or ``"paused"``), ``output``, ``pending``, ``snapshot``
    and ``usage``. All of this is JSON data.

    Each checkpoint goes out as a heartbeat, and the run waits until the server has it. A retry
    goes on from there, so only what had not finished runs again, with the same
    `Context.idempotency_key`. Cancelling the activity cancels the run, and waits for it to end.

    Temporal's worker fails an oversized heartbeat in a way that is retried, which would repeat the
    same work for ever: hence ``max_payload``.

    :param store: Keeps the journal, in place of the heartbeats. A request then has a ``key``, and
        no ``snapshot``, and the run can be watched, sent to and stopped under that key.
    :param name: The activity's type. By default it is the flow's name, as in `Stage.as_tool`.
    :param budget: With ``middleware`` and ``approver``, as for `Stage.run`.
    :param max_payload: A snapshot or result of more bytes fails the activity, with no retry.
    """
    [node] = nodes_of("activity()", [flow])
    checks.whole_number("activity(max_payload=)", max_payload, least=1)
    options = checked_options(budget=budget, middleware=middleware, approver=approver)
    if store is not None:
        from trio_agents.store import Store  # it needs an extra

        checks.instance("activity(store=)", store, Store, 'a Store("postgresql://...")')
    attempt = _Attempt if store is None else _StoredAttempt

    @temporalio.activity.defn(name=name or node.label)
    async def run_flow(request: Any) -> dict[str, Any]:
        try:
            return await attempt(flow, options, max_payload, store).run(request)
        except (*_FINAL, ProviderError, AllFailed) as error:
            raise _failure(error) from error

    return run_flow


@attrs.frozen
class _Begin:
    input: Any


@attrs.frozen
class _Resume:
    snapshot: str
    decisions: _Decisions = attrs.Factory(dict)


@attrs.frozen
class _Keyed:
    key: str
    input: Any = None
    owner: str | None = None
    decisions: _Decisions = attrs.Factory(dict)


@attrs.define(eq=False, repr=False, slots=False)
class _Attempt:
    _flow: Stage[Any, Any]
    _options: RunOptions
    _max_payload: int
    _store: Store | None
    _info: temporalio.activity.Info = attrs.Factory(temporalio.activity.info)
    _unmuted: contextvars.Context = attrs.Factory(contextvars.copy_context)

    def __attrs_post_init__(self) -> None:
        self._server = _handle(self._info)
        # A heartbeat replaces the stored details, so each carries the latest snapshot again.
        self._details = tuple(self._info.heartbeat_details)

    # In the worker's thread, under asyncio

    async def run(self, request: object) -> dict[str, Any]:
        beating = asyncio.create_task(self._keep_beating())
        try:
            return await aio.call(self._perform, request)
        finally:
            beating.cancel()
            self._beat()  # the worker sends the last one with a failure

    async def _keep_beating(self) -> None:
        """Cancellation comes only as the answer to a heartbeat, so a long step needs them too."""
        timeout = self._info.heartbeat_timeout or timedelta.max
        interval = min(_BEAT_SECONDS, timeout.total_seconds() / 10)
        while True:
            await asyncio.sleep(interval)
            self._beat()

    def _beat(self) -> None:
        self._unmuted.run(temporalio.activity.heartbeat, *self._details)

    async def _deliver(self) -> None:
        """Return once the server has the latest snapshot.

        The worker throttles heartbeats, and never says when one has arrived, so this goes past it.
        If the server has given the activity to another worker it raises, and no effect follows.
        """
        self._beat()  # or the one that the worker holds back would undo this one
        if self._server is not None:
            # The server has kept it all the same, and the worker will hear of the cancellation.
            with contextlib.suppress(AsyncActivityCancelledError):
                await self._server.heartbeat(*self._details)

    # In Trio's thread

    async def _perform(self, request: object) -> dict[str, Any]:
        _mute_heartbeats()
        result: dict[str, Any] = {"output": None, "pending": [], "snapshot": None}
        try:
            done = await self._run(request)
            result |= {"status": "completed", "output": done.output, "usage": done.usage}
        except RunPaused as paused:
            snapshot = paused.snapshot
            result |= {"status": "paused", "pending": snapshot.pending, "usage": snapshot.usage}
            result["snapshot"] = _dump(snapshot) if self._store is None else None
        try:
            data: dict[str, Any] = jsonable(result)
        except TypeError as error:
            fault = f"The output cannot be sent: {error}. Return plain data."
            raise errors.OutputError(fault) from None
        self._check_size("result", data)
        return data

    async def _run(self, request: object) -> Result[Any]:
        input = _load(self._details[0]) if self._details else _read(request, self._flow)
        # Not random, so that keys are the same even if no heartbeat got through.
        own: RunOptions = {"run_id": _identity(self._info), "on_checkpoint": self._save}
        return await self._flow.run(input, **self._options | own)

    async def _save(self, snapshot: Snapshot) -> None:
        text = _dump(snapshot)
        self._check_size("snapshot", text)
        self._details = (text,)
        await aio.wrap(self._deliver)()

    def _check_size(self, what: str, data: object) -> None:
        size = len(json.dumps(data, separators=(",", ":")))
        if size > self._max_payload:
            raise ContinuationError(
                f"The {what} has {size:,} bytes, and max_payload is {self._max_payload:,}. Pass "
                "large values by reference, or give activity() a store=. If your "
                "Temporal takes larger payloads, raise max_payload."
            )


class _StoredAttempt(_Attempt):
    """The run is submitted to a queue that no serving block takes from, and served right here."""

    async def _run(self, request: object) -> Result[Any]:
        from trio_agents.store import Bound, Stopped
        from trio_agents.store._bound import binding_of
        from trio_agents.store._queue import retry
        from trio_agents.store._worker import Worker

        assert self._store is not None
        asked = _structure(request, _Keyed, '{"key": ..., "input": ...}, or with "decisions"')
        binding = binding_of(self._store.bind(self._flow, asked.key))
        binding = binding.with_defaults(**self._options | {"owner": asked.owner})
        binding = attrs.evolve(binding, queue="temporal")
        key: Bound[Any, Any] = Bound(binding)
        database, flows, options = binding.database, [binding.flow], binding.defaults
        worker = Worker(database, flows, [], options, limit=1, drain=0, queue=binding.queue)
        async with worker.open(takes_work=False):
            run_id: str = self._details[0] if self._details else ""
            try:
                with trio.CancelScope(shield=True):  # so that what is submitted can be stopped
                    run_id = run_id or await self._submit(key, asked)
                if asked.input is None:  # by the next attempt, the key may have another run
                    self._details = (run_id,)
                    await aio.wrap(self._deliver)()
                if self._info.attempt > 1:
                    await database.transact(lambda c: retry(c, binding.address, run_id))
                while True:  # a worker that has died keeps the key until its lease expires
                    await worker.claim([binding.id])
                    with trio.move_on_after(_CLAIM_SECONDS):
                        return await key.result(run_id=run_id)
            except Stopped as error:
                raise ApplicationError(str(error), type="Stopped", non_retryable=True) from error
            finally:
                # Any other cancellation, such as a shutdown, leaves it for the next attempt.
                details = temporalio.activity.cancellation_details()
                if run_id and details is not None and details.cancel_requested:
                    with trio.CancelScope(shield=True):
                        await key.stop(run_id=run_id)

    async def _submit(self, key: Bound[Any, Any], asked: _Keyed) -> str:
        from trio_agents.store._bound import binding_of
        from trio_agents.store._intake import Order
        from trio_agents.store._worker import submit

        is_retry = self._info.attempt > 1
        for call_id, decision in asked.decisions.items():
            if not is_retry or call_id in [call.id for call in await key.pending()]:
                await _decide(key, (call_id, decision))
        if asked.input is not None:
            return await key.submit(_input(asked.input, self._flow), run_id=_identity(self._info))
        binding, is_asked_for = binding_of(key), not (is_retry or asked.decisions)
        return await submit(binding, Order(None, binding.defaults), revives=is_asked_for)


def _mute_heartbeats() -> None:
    """Make ``heartbeat()`` do nothing in this task and below it.

    A tool's own would replace the snapshot, and a retry would repeat finished work. The SDK's one
    public way is an interceptor, which each user would have to give their worker. So this uses a
    private class. If an SDK has changed that, activities still run, and one of our tests fails.
    """
    with contextlib.suppress(AttributeError, TypeError):
        context = temporalio.activity._Context.current()
        context.set(dataclasses.replace(context, heartbeat=lambda *details: None))


def _read(request: object, flow: Stage[Any, Any]) -> object:
    """The input or the snapshot that ``request`` stands for."""
    forms = '{"input": ...}, or {"snapshot": ..., "decisions": {...}}'
    if not (isinstance(request, dict) and "snapshot" in request):
        return _input(_structure(request, _Begin, forms).input, flow)
    asked = _structure(request, _Resume, forms)
    return functools.reduce(_decide, asked.decisions.items(), _load(asked.snapshot))


def _structure(request: object, kind: type[T], forms: str) -> T:
    try:
        return cast(T, structure(STRICT, request, kind))
    except Invalid as error:
        fault = f"The activity's argument is invalid: {error}. Give {forms}."
        raise CompositionError(fault) from None


def _input(data: object, flow: Stage[Any, Any]) -> object:
    node = node_of(flow)
    try:
        return structure(STRICT, data, node.accepts)
    except Invalid as error:
        raise CompositionError(f"The input does not fit {node.label!r}: {error}.") from None


def _decide(paused: Snapshot | Bound[Any, Any], item: tuple[str, object]) -> Any:
    match item:
        case call_id, True:
            return paused.approve(call_id)
        case call_id, {"arguments": dict(arguments), **rest} if not rest:
            return paused.approve(call_id, arguments)
        case call_id, {"answer": answer, **rest} if not rest:
            return paused.answer(call_id, answer)
        case call_id, False | str() as reason:
            return paused.deny(call_id, reason or "")
    raise CompositionError(
        f"The decision on {item[0]!r} is invalid. "
        'Give true, false, a reason for denying, {"arguments": {...}} or {"answer": ...}.'
    )


def _dump(snapshot: Snapshot) -> str:
    # As text, because Temporal's converter sorts the keys of every dict that it is given.
    return jsontext.dumps(snapshot.to_jsonable()).decode()


def _load(text: str) -> Snapshot:
    try:
        data = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        raise ContinuationError(
            "The snapshot is damaged: it is not JSON text. Pass it on as the activity returned it."
        ) from None
    return Snapshot.from_jsonable(data)


def _handle(info: temporalio.activity.Info) -> AsyncActivityHandle | None:
    """The activity as the server knows it. A local one has none, nor has one under test."""
    try:
        client = temporalio.activity.client()
    except RuntimeError:
        return None
    if info.is_local:
        return None
    # A codec may choose its key by this, so it must be what the worker will decode with.
    context = ActivitySerializationContext(
        namespace=info.namespace,
        workflow_id=info.workflow_id,
        workflow_type=info.workflow_type,
        activity_type=info.activity_type,
        activity_id=info.activity_id,
        activity_task_queue=info.task_queue,
        is_local=False,
    )
    handle = client.get_async_activity_handle(task_token=info.task_token)
    return handle.with_context(info.nexus_serialization_context or context)


def _identity(info: temporalio.activity.Info) -> str:
    names = info.namespace, info.workflow_run_id or info.activity_run_id, info.activity_id
    return hashlib.sha256(ascii(names).encode()).hexdigest()[:32]


def _may_pass(error: Exception) -> bool:
    if isinstance(error, AllFailed):
        return any(map(_may_pass, error.exceptions))
    return error.retryable if isinstance(error, ProviderError) else not isinstance(error, _FINAL)


def _failure(error: Exception) -> ApplicationError:
    after = error.retry_after if isinstance(error, ProviderError) else None
    return ApplicationError(
        str(error),
        type=type(error).__name__,
        non_retryable=not _may_pass(error),
        next_retry_delay=timedelta(seconds=after) if after else None,
    )
