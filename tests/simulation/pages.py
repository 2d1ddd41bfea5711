"""A chat's page in each protocol: what it posts, and the messages that it builds from a stream.

Like the real clients, it refuses a stream whose texts and calls are not opened and closed in order.
"""

import itertools
import json

import attrs

from tests.simulation.world import sight_of


class Garbled(Exception):
    """The client would throw on this stream."""


def _copy(data):
    return json.loads(json.dumps(data))


@attrs.define
class Page:
    ids: itertools.count
    messages: list = attrs.Factory(list)
    asked: dict = attrs.Factory(dict)
    """The arguments of each call that waits, by the id of its approval, or else its own."""
    outcome: str = "cut"
    texts: dict = attrs.Factory(dict)
    """Those of the latest stream, by id."""
    _open: dict = attrs.Factory(dict)

    def copy(self):
        return type(self)(self.ids, _copy(self.messages), dict(self.asked))

    def go_back_to(self, id):
        """Drop that message, and all after it."""
        del self.messages[[message["id"] for message in self.messages].index(id) :]

    def reply_to(self, id, messages):
        """What shows of the reply to that message, in a form that can be compared."""
        later = itertools.dropwhile(lambda message: message["id"] != id, messages)
        reply = itertools.takewhile(lambda message: message["role"] != "user", list(later)[1:])
        return self._shown(list(reply))

    def begin(self):
        self.asked, self.outcome, self.texts, self._open = {}, "cut", {}, {}

    def feed(self, chunk):
        try:
            self._apply(chunk)
        except LookupError:
            raise Garbled(f"{chunk} is for something that is not open") from None

    def _end(self, outcome):
        if self._open:
            raise Garbled(f"it ends with {list(self._open)} open")
        self.outcome = outcome


class AiSdkPage(Page):
    protocol = "ai-sdk"

    def say(self, id, text, is_edit=False):
        self.messages.append({"id": id, "role": "user", "parts": [{"type": "text", "text": text}]})
        return self._body("submit-message", id if is_edit else None)

    def regenerate(self, id, text):
        replies = [m["id"] for m in self.messages[-1:] if m["role"] == "assistant"]
        self.go_back_to(id)
        self.say(id, text)
        return self._body("regenerate-message", *replies)

    def decide(self, verdicts):
        for part in self.messages[-1]["parts"]:
            id = part.get("approval", {}).get("id")
            if part.get("state") == "approval-requested" and id in verdicts:
                part.update(
                    state="approval-responded", approval={"id": id, "approved": verdicts[id]}
                )
            elif verdicts.get(part.get("toolCallId")):
                part.update(state="output-available", output=sight_of(part["input"]["input"]))
            elif part.get("toolCallId") in verdicts:
                part.update(state="output-error", errorText="It is dark.")
        return self._body("submit-message", self.messages[-1]["id"])

    def _shown(self, messages):
        fields = "type", "text", "toolCallId", "input", "output"
        return [
            [message["id"], *map(part.get, fields), "toolCallId" in part and part["state"]]
            for message in messages
            for part in message["parts"]
            if part["type"] != "step-start"
        ]

    def _body(self, trigger, id=None):
        messages = _copy(self.messages[-1:])
        return {"id": "thread", "messages": messages, "trigger": trigger, "messageId": id}

    def _apply(self, chunk):
        kind, parts = chunk["type"], self.messages[-1]["parts"]
        calls = {part["toolCallId"]: part for part in parts if "toolCallId" in part}
        id = chunk.get("toolCallId") or chunk.get("id")
        match kind.split("-"):
            case ["start"] if self.messages[-1]["id"] != chunk["messageId"]:
                self.messages.append({"id": chunk["messageId"], "role": "assistant", "parts": []})
            case ["text" | "reasoning" as sort, "start"]:
                self._open[id] = {"type": sort, "text": ""}
                parts.append(self._open[id])
            case ["text" | "reasoning" as sort, "delta"]:
                self._open[id]["text"] += chunk["delta"]
                if sort == "text":
                    self.texts[id] = self._open[id]["text"]
            case ["text" | "reasoning", "end"]:
                del self._open[id]
            case ["tool", "input", "start"]:
                if id in calls:
                    raise Garbled(f"two calls have the id {id}")
                name = f"tool-{chunk['toolName']}"
                parts.append({"type": name, "toolCallId": id, "state": "input-streaming"})
            case ["tool", "input", "available"]:
                calls[id].update(state="input-available", input=chunk["input"])
                calls[id]["providerExecuted"] = chunk["providerExecuted"]
                if not chunk["providerExecuted"]:
                    self.asked[id] = chunk["input"]
            case ["tool", "output", how]:
                calls[id].update(state=f"output-{how}", output=chunk.get("output"))
            case ["tool", "approval", "request"]:
                calls[id].update(state="approval-requested", approval={"id": chunk["approvalId"]})
                self.asked[chunk["approvalId"]] = calls[id]["input"]
            case ["finish"]:
                outcomes = {"stop": "completed", "tool-calls": "paused"}
                if chunk["finishReason"] == "error":
                    self._open.clear()
                self._end(outcomes.get(chunk["finishReason"], "failed"))


class AgUiPage(Page):
    protocol = "ag-ui"

    def say(self, id, text, is_edit=False):
        self.messages.append({"id": id, "role": "user", "content": text})
        return self._body()

    def regenerate(self, id, text):
        self.go_back_to(id)
        return self.say(id, text)

    def decide(self, verdicts):
        if verdicts.keys() <= self._calls().keys():
            self.messages += [self._result(*verdict) for verdict in verdicts.items()]
            return self._body()
        resume = [
            {"interruptId": id, "status": "resolved", "payload": {"approved": is_approved}}
            for id, is_approved in verdicts.items()
        ]
        return self._body() | {"resume": resume}

    def _result(self, id, has_worked):
        result = {"id": f"result{next(self.ids)}", "role": "tool", "toolCallId": id}
        if has_worked:
            return result | {"content": sight_of(self.asked[id]["input"])}
        return result | {"content": "It is dark.", "error": "It is dark."}

    def _calls(self):
        return {call["id"]: call for m in self.messages for call in m.get("toolCalls", ())}

    def _shown(self, messages):
        fields = "role", "content", "toolCalls", "toolCallId"
        # If the staff have answered a call first, nothing can take the page's own result back.
        answered = {m.get("toolCallId") for m in messages if m["id"].endswith("-by-server")}
        return {
            m["id"]: list(map(m.get, fields))
            for m in messages
            if m["role"] != "activity"
            and not (m["id"].startswith("result") and m["toolCallId"] in answered)
        }

    def _body(self):
        messages = _copy(self.messages)
        return {"threadId": "thread", "runId": f"run{next(self.ids)}", "messages": messages}

    def _apply(self, chunk):
        kind, id = chunk["type"], chunk.get("toolCallId") or chunk.get("messageId")
        calls = self._calls()
        match kind.split("_"):
            case ["TEXT" | "REASONING", "MESSAGE", "START"]:
                self._open[id] = {"id": id, "role": chunk["role"], "content": ""}
                self.messages.append(self._open[id])
            case ["TEXT" | "REASONING" as sort, "MESSAGE", "CONTENT"]:
                self._open[id]["content"] += chunk["delta"]
                if sort == "TEXT":
                    self.texts[id] = self._open[id]["content"]
            case ["TEXT" | "REASONING", "MESSAGE", "END"] | ["TOOL", "CALL", "END"]:
                del self._open[id]
            case ["TOOL", "CALL", "START"]:
                if id in calls:
                    raise Garbled(f"two calls have the id {id}")
                self._open[id] = {"name": chunk["toolCallName"], "arguments": ""}
                call = {"id": id, "type": "function", "function": self._open[id]}
                self._message(chunk["parentMessageId"]).setdefault("toolCalls", []).append(call)
            case ["TOOL", "CALL", "ARGS"]:
                self._open[id]["arguments"] += chunk["delta"]
            case ["TOOL", "CALL", "RESULT"]:
                result = {
                    "role": "tool",
                    "toolCallId": calls[id]["id"],
                    "content": chunk["content"],
                }
                self.messages.append({"id": chunk["messageId"], **result})
            case ["STEP", "STARTED"]:
                self._open[chunk["stepName"]] = chunk
            case ["STEP", "FINISHED"]:
                del self._open[chunk["stepName"]]
            case ["RUN", "FINISHED"]:
                outcome = chunk.get("outcome", {})
                waiting = {id: id for id in outcome.get("pendingToolCallIds", ())}
                waiting |= {
                    each["id"]: each["toolCallId"] for each in outcome.get("interrupts", ())
                }
                for name, id in waiting.items():
                    self.asked[name] = json.loads(calls[id]["function"]["arguments"])
                outcomes = {"success": "paused" if waiting else "completed", "interrupt": "paused"}
                self._end(outcomes.get(outcome.get("type"), "failed"))
            case ["RUN", "ERROR"]:
                self.outcome = "failed"

    def _message(self, id):
        if all(message["id"] != id for message in self.messages):
            self.messages.append({"id": id, "role": "assistant"})
        return next(message for message in self.messages if message["id"] == id)
