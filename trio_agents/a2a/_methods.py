"""A2A's methods, as our server carries them out."""

from __future__ import annotations

import re
from typing import Any, TypeVar
from urllib.parse import parse_qs

import trio

from trio_agents import Context, ContinuationError
from trio_agents._asgi import STALL_SECONDS, AsgiClient
from trio_agents._convert import jsontext
from trio_agents._values.callbacks import call
from trio_agents.a2a import _wire as wire
from trio_agents.a2a._account import UNGUESSABLE, CallerTasks, TaskView
from trio_agents.a2a._input import check_message
from trio_agents.a2a._parts import JSON_TYPE
from trio_agents.a2a._tasks import LOG, Service
from trio_agents.a2a._wire import Code, Rejected, State
from trio_agents.store import DatabaseFault
from trio_agents.store._rows import Damaged

T = TypeVar("T")

MAX_REQUEST = 32 << 20
MAX_WATCHERS = 100
RETRY_SECONDS = 5.0
_EARLY_SECONDS = 15
_LOOPBACK = ("127.0.0.1", "::1")
_PROXY_HEADERS = ("x-forwarded-for", "x-real-ip", "forwarded")
_PUSH_METHOD = re.compile("(Create|Get|List|Delete)TaskPushNotificationConfigs?")


class RpcRequest:
    """One JSON-RPC request, and its response."""

    def __init__(self, service: Service, client: AsgiClient) -> None:
        self._client = client
        self._account = CallerTasks(service)
        self._id: str | int | float | None = None
        self._has_answered = False
        self._is_streaming = False

    async def carry_out(self) -> None:
        try:
            await self._identify()
            body = await self._client.read(MAX_REQUEST)
            if not self._client.is_gone:
                await self._perform(*self._parse(body))
        except Rejected as refusal:
            await self._refuse(refusal)
        except Damaged as error:
            LOG.error("%s", error)
            await self._refuse(Rejected("The stored task is damaged.", Code.INTERNAL_ERROR))
        except ContinuationError:  # it was forgotten while we were at it
            await self._refuse(wire.no_task())
        except DatabaseFault as fault:
            LOG.error("%s", fault)
            await self._refuse(wire.busy("The server cannot reach its tasks."))
        if self._is_streaming:
            await self._client.finish()

    async def _identify(self) -> None:
        account = self._account
        if account.service.identify is None:
            account.address = self._forwarded_for() or self._host()
            return
        try:
            with Context.outside():
                caller = await call(account.service.identify, self._client.scope)
            if caller is not None and caller is not False:
                account.open_for(caller)
                return
        except Exception:
            LOG.exception("serve(caller=) failed, so the request was refused")
        raise Rejected("The caller is not known.", Code.INVALID_REQUEST, status=401)

    def _parse(self, body: bytes) -> tuple[str, object]:
        """The method, and its parameters."""
        client = self._client
        if len(body) > MAX_REQUEST:
            reason = f"A request may have at most {MAX_REQUEST:,} bytes."
            raise Rejected(reason, Code.INVALID_REQUEST, status=413)
        # A web page can post any other type to any server, without the server's leave.
        media_type = client.header("content-type").partition(";")[0].strip().lower()
        if media_type not in (JSON_TYPE, "application/a2a+json"):
            reason = f"The Content-Type must be {JSON_TYPE}."
            raise Rejected(reason, Code.CONTENT_TYPE_NOT_SUPPORTED)
        try:
            request = jsontext.loads(body)
        except ValueError as error:
            raise Rejected(f"The request is not JSON: {error!s:.200}", Code.PARSE_ERROR) from None
        fields = request if isinstance(request, dict) else {}
        id, method = fields.get("id"), fields.get("method")
        if isinstance(id, str | int | float) and len(str(id)) <= 1000:
            self._id = id
        if self._id is None or fields.get("jsonrpc") != "2.0" or not isinstance(method, str):
            reason = 'A request needs "jsonrpc": "2.0", an "id" and a "method".'
            raise Rejected(reason, Code.INVALID_REQUEST)
        query = parse_qs(client.scope.get("query_string", b"").decode("latin-1"))
        version = client.header(wire.VERSION_HEADER) or query.get("A2A-Version", ["0.3"])[0]
        if not wire.is_our_version(version):
            reason = f"This agent speaks A2A {wire.VERSION} alone. Set the header A2A-Version."
            raise Rejected(reason, Code.VERSION_NOT_SUPPORTED)
        return method, fields.get("params") or {}

    async def _answer(self, result: object) -> None:
        self._has_answered = self._has_answered or not self._client.is_gone
        await self._write(200, result=result)

    async def _refuse(self, refusal: Rejected) -> None:
        error: dict[str, Any] = {"code": refusal.code, "message": str(refusal)}
        if refusal.code > Code.INVALID_REQUEST:  # it is one of A2A's own
            kind = {"@type": "type.googleapis.com/google.rpc.ErrorInfo"}
            error["data"] = [kind | {"reason": refusal.code.name, "domain": "a2a-protocol.org"}]
        await self._write(refusal.status, error=error)

    async def _write(self, status: int, **fields: object) -> None:
        body = wire.write({"jsonrpc": "2.0", "id": self._id, **fields})
        if self._is_streaming:
            await self._client.write(b"data: %s\n\n" % body)
        else:
            await self._client.respond(status, body, {"content-type": JSON_TYPE})

    async def _perform(self, method: str, params: object) -> None:
        account = self._account
        match method:
            case "SendMessage" | "SendStreamingMessage":
                await self._send(_read(params, wire.SendParams), streams=method != "SendMessage")
            case "GetTask":
                asked = _read(params, wire.TaskParams)
                await self._answer((await account.get(asked.id)).shown(asked.history_length))
            case "ListTasks":
                await self._answer(await account.page(_read(params, wire.ListParams)))
            case "CancelTask":
                await self._cancel(_read(params, wire.TaskParams).id)
            case "SubscribeToTask":
                task = await account.find(_read(params, wire.TaskParams).id)
                if task.state in wire.ENDED:
                    raise Rejected("This task has ended. Use GetTask.", Code.UNSUPPORTED_OPERATION)
                await self._client.while_connected(lambda: self._stream(task, wire.ENDED, None))
            case "GetExtendedAgentCard":
                raise Rejected("This agent has no extended card.", Code.UNSUPPORTED_OPERATION)
            case _ if _PUSH_METHOD.fullmatch(method):
                raise _no_push()
            case _:
                raise Rejected(f"A2A {wire.VERSION} has no {method!r:.80}.", Code.METHOD_NOT_FOUND)

    async def _send(self, params: wire.SendParams, streams: bool) -> None:
        account, configuration = self._account, params.configuration or wire.Configuration()
        check_message(params.message)
        if configuration.task_push_notification_config:
            raise _no_push()
        self._check_context_id(params.message)
        task: TaskView | None = None
        began = trio.current_time()

        async def work() -> None:
            nonlocal task
            task = await account.send(params.message)
            if streams:
                await self._stream(task, wire.SETTLED, configuration.history_length)
            elif not configuration.return_immediately:
                task = await account.settled(task)

        try:
            await self._client.while_connected(work)
            if task is not None and not streams:
                await self._answer(task.as_reply(configuration.history_length))
        finally:
            # A caller who was never sent the task's id could not cancel it.
            if account.sent_to and not self._has_answered:
                with trio.move_on_after(STALL_SECONDS, shield=True):
                    await account.stop_unless_wanted(account.sent_to, 0)
        # Nor could one who left before it had read the id, and we cannot tell whether it had. If it
        # stayed for longer, it has the id, and may come back after a crash.
        has_left_early = self._client.is_gone and trio.current_time() < began + _EARLY_SECONDS
        if account.sent_to and has_left_early and self._client.header(wire.TIED_HEADER):
            await account.stop_unless_wanted(account.sent_to, RETRY_SECONDS)

    async def _stream(self, task: TaskView, until: frozenset[State], history: int | None) -> None:
        streams = self._account.service.streams
        if streams[task.id] >= MAX_WATCHERS:
            raise wire.busy(f"This task already has {MAX_WATCHERS} streams.")
        streams[task.id] += 1
        try:
            await self._client.start_stream({})
            self._is_streaming = True
            await self._answer(wire.Update(task=task.shown(history)))
            task.history = []  # which many streams would each hold a copy of
            await self._account.follow(task, until, self._answer)
        finally:
            streams[task.id] -= 1
            if not streams[task.id]:
                del streams[task.id]

    async def _cancel(self, id: str) -> None:
        task = await self._account.find(id)
        if task.state not in wire.ENDED - {State.CANCELED}:
            await self._account.service.stop(task.binding.key, task.id)
            task = await self._account.find(id)
        if task.state is not State.CANCELED:
            raise Rejected("This task has ended already.", Code.TASK_NOT_CANCELABLE)
        await self._answer(task.shown())

    def _check_context_id(self, message: wire.Message) -> None:
        """Two strangers who both chose ``"1"`` would share a conversation."""
        is_short = 0 < len(message.context_id or "") < UNGUESSABLE
        is_near = self._host() in _LOOPBACK and not self._forwarded_for()
        if is_short and not (is_near or self._account.name or message.task_id):
            raise Rejected(
                "Another caller could guess this contextId. Leave it out, or use a random UUID."
            )

    def _forwarded_for(self) -> str:
        named = next(filter(None, map(self._client.header, _PROXY_HEADERS)), "")
        return named.partition(",")[0] or named

    def _host(self) -> str:
        return str((self._client.scope.get("client") or [""])[0])


def _read(params: object, kind: type[T]) -> T:
    try:
        return wire.read(wire.in_camel_case(params), kind)
    except ValueError as error:
        raise Rejected(f"Invalid params: {error!s:.500}") from None


def _no_push() -> Rejected:
    return Rejected("This agent sends no push notifications.", Code.PUSH_NOTIFICATION_NOT_SUPPORTED)
