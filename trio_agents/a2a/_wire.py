"""The objects of A2A 1.0, as far as we read or write them. There is no I/O here.

The protocol is defined in Protocol Buffers, whose JSON leaves out a field that has its default,
or writes it as null. Fields that are not listed here are ignored.
"""

from __future__ import annotations

import enum
import uuid
from datetime import datetime
from typing import Annotated, Any, TypeVar

import msgspec

from trio_agents._convert import jsontext

VERSION = "1.0"
VERSION_HEADER = "a2a-version"
BINDING = "JSONRPC"
CARD_PATH = "/.well-known/agent-card.json"
PAUSED = "trioAgentsPaused"
"""In a message's metadata: the task waits for an approval, so this is no answer."""
TIED_HEADER = "trio-agents-tied"
"""On a request: its caller leaves a stream only to cancel the task, or by mishap."""

Id = Annotated[str, msgspec.Meta(max_length=1000)]
T = TypeVar("T")


class State(enum.StrEnum):
    UNSPECIFIED = "TASK_STATE_UNSPECIFIED"
    SUBMITTED = "TASK_STATE_SUBMITTED"
    WORKING = "TASK_STATE_WORKING"
    INPUT_REQUIRED = "TASK_STATE_INPUT_REQUIRED"
    AUTH_REQUIRED = "TASK_STATE_AUTH_REQUIRED"
    COMPLETED = "TASK_STATE_COMPLETED"
    FAILED = "TASK_STATE_FAILED"
    CANCELED = "TASK_STATE_CANCELED"
    REJECTED = "TASK_STATE_REJECTED"


WAITING = frozenset({State.INPUT_REQUIRED, State.AUTH_REQUIRED})
ENDED = frozenset({State.COMPLETED, State.FAILED, State.CANCELED, State.REJECTED})
UNSUCCESSFUL = ENDED - {State.COMPLETED}
SETTLED = WAITING | ENDED
"""The states in which a task does no work."""


class Code(enum.IntEnum):
    """JSON-RPC's errors, and from -32001 on A2A's own, whose names are sent as their reasons."""

    PARSE_ERROR = -32700
    INVALID_REQUEST = -32600
    METHOD_NOT_FOUND = -32601
    INVALID_PARAMS = -32602
    INTERNAL_ERROR = -32603
    TASK_NOT_FOUND = -32001
    TASK_NOT_CANCELABLE = -32002
    PUSH_NOTIFICATION_NOT_SUPPORTED = -32003
    UNSUPPORTED_OPERATION = -32004
    CONTENT_TYPE_NOT_SUPPORTED = -32005
    VERSION_NOT_SUPPORTED = -32009


class Rejected(Exception):
    """Our server turns a request down, in words that are meant for the caller."""

    def __init__(self, message: str, code: Code = Code.INVALID_PARAMS, status: int = 200) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


def busy(reason: str) -> Rejected:
    return Rejected(f"{reason} Try again later.", Code.INTERNAL_ERROR, status=503)


def no_task() -> Rejected:
    return Rejected("There is no such task. It may have expired.", Code.TASK_NOT_FOUND)


class Object(msgspec.Struct, rename="camel", omit_defaults=True):
    """Its fields are in camel case on the wire, and left out if they have their defaults."""


class Part(Object):
    """It has one of the first four."""

    text: str | None = None
    raw: str | None = None
    url: str | None = None
    data: Any = msgspec.UNSET
    filename: str | None = None
    media_type: str | None = None


class Message(Object):
    message_id: Id = ""
    role: str = ""
    parts: list[Part] = []
    context_id: Id | None = None
    task_id: Id | None = None
    metadata: dict[str, Any] | None = None

    def within(self, context: str, task: str) -> Message:
        return msgspec.structs.replace(self, context_id=context, task_id=task)


class Artifact(Object):
    artifact_id: Id = ""
    parts: list[Part] = []


class Status(Object):
    state: State = State.UNSPECIFIED
    message: Message | None = None
    timestamp: str | None = None


class Task(Object):
    id: Id
    status: Status
    context_id: Id | None = None
    artifacts: list[Artifact] | None = None
    history: list[Message] | None = None


class StatusUpdate(Object):
    task_id: Id
    status: Status
    context_id: Id | None = None


class ArtifactUpdate(Object):
    task_id: Id
    artifact: Artifact
    context_id: Id | None = None
    append: bool | None = None
    last_chunk: bool | None = None


class Update(Object):
    """The result of sending a message, or one event of a stream. It has one of these."""

    task: Task | None = None
    message: Message | None = None
    status_update: StatusUpdate | None = None
    artifact_update: ArtifactUpdate | None = None


class LastWord(Object):
    """Not A2A's: what our server tells of a run that has ended or paused, as the store keeps it."""

    message: Message | None = None
    answer: list[Part] = []


Count = Annotated[int, msgspec.Meta(ge=0)]


class Configuration(Object):
    return_immediately: bool | None = None
    history_length: Count | None = None
    task_push_notification_config: dict[str, Any] | None = None


class SendParams(Object):
    message: Message
    configuration: Configuration | None = None


class TaskParams(Object):
    id: Id
    history_length: Count | None = None


class ListParams(Object):
    context_id: Id | None = None
    status: State | None = None
    page_size: Annotated[int, msgspec.Meta(ge=1, le=100)] | None = None
    page_token: Id | None = None
    history_length: Count | None = None
    status_timestamp_after: Annotated[datetime, msgspec.Meta(tz=True)] | None = None
    include_artifacts: bool | None = None


class Interface(Object):
    url: str = ""
    protocol_binding: str = ""
    protocol_version: str = ""
    tenant: str | None = None


class Capabilities(Object):
    streaming: bool | None = None


class Skill(Object):
    description: str | None = None


class Card(Object):
    name: str
    description: str | None = None
    supported_interfaces: list[Interface] | None = None
    capabilities: Capabilities | None = None
    skills: list[Skill] | None = None


def read(data: object, kind: type[T]) -> T:
    """Raises `ValueError`, which names the field that is wrong."""
    return msgspec.convert(data, kind)


def write(value: object) -> bytes:
    return jsontext.dumps(msgspec.to_builtins(value))


def new_id() -> str:
    return str(uuid.uuid4())


def say(parts: list[Part], id: str | None = None) -> Message:
    return Message(id or new_id(), "ROLE_AGENT", parts)


def is_our_version(version: str) -> bool:
    return version.split(".")[:2] == VERSION.split(".")


def in_camel_case(value: object) -> object:
    """A request may also spell a field as its definition does, such as ``context_id``."""
    if isinstance(value, list):
        return [in_camel_case(item) for item in value]
    if not isinstance(value, dict):
        return value
    fields = {}
    for name, item in value.items():
        first, *rest = name.split("_")
        is_ours = name in ("message", "configuration", "parts")  # the others hold users' data
        fields[first + "".join(map(str.title, rest))] = in_camel_case(item) if is_ours else item
    return fields
