"""An Agent Client Protocol agent on the official SDK. Its prompt is its script: a step to a line.

It logs each session to a file in its working folder, which is also what it loads a session from.
"""

import asyncio
import subprocess
import uuid
from pathlib import Path

import acp
from acp import schema

OPTIONS = [
    schema.PermissionOption(option_id=f"id-{kind}", name=kind, kind=kind)
    for kind in ("allow_always", "allow_once", "reject_always", "reject_once")
]


def select(id, category, *values):
    options = [schema.SessionConfigSelectOption(value=value, name=value) for value in values]
    return schema.SessionConfigOptionSelect(
        type="select", id=id, name=id, category=category, current_value=values[0], options=options
    )


def chunk(kind, text):
    return kind(content=schema.TextContentBlock(text=text))


SETTINGS = [select("m", "model", "small", "big"), select("e", "thought_level", "off", "high")]


class Agent:
    def on_connect(self, client):
        self.client = client
        self.cancelled = asyncio.Event()

    def log(self, text):
        with open(f"{self.session}.log", "a") as file:
            print(text, file=file)

    async def send(self, update):
        await self.client.session_update(session_id=self.session, update=update)

    async def initialize(self, protocol_version, client_capabilities, **rest):
        self.reports_usage = client_capabilities.session.token_usage is not None
        able = schema.AgentCapabilities(load_session=True)
        return acp.InitializeResponse(protocol_version=protocol_version, agent_capabilities=able)

    async def new_session(self, cwd, **rest):
        self.session = f"{cwd}/{uuid.uuid4().hex}"
        return acp.NewSessionResponse(session_id=self.session, config_options=SETTINGS)

    async def load_session(self, cwd, session_id, **rest):
        self.session = session_id
        if not Path(f"{session_id}.log").exists():  # noqa: ASYNC240
            raise acp.RequestError.resource_not_found()
        await self.send(chunk(schema.AgentMessageChunk, "Replayed history."))
        return acp.LoadSessionResponse(config_options=SETTINGS)

    async def set_config_option(self, config_id, session_id, value, **rest):
        self.log(f"{config_id}={value}")
        return schema.SetSessionConfigOptionResponse(config_options=SETTINGS)

    async def cancel(self, session_id, **rest):
        self.log("cancel")
        self.cancelled.set()

    async def prompt(self, prompt, session_id, **rest):
        self.log(prompt[0].text)
        for number, line in enumerate(prompt[0].text.splitlines()):
            verb, _, argument = line.partition(" ")
            if verb == "say":
                await self.send(chunk(schema.AgentMessageChunk, argument))
            elif verb == "think":
                await self.send(chunk(schema.AgentThoughtChunk, argument))
            elif verb == "ask":
                await self.ask(f"call-{number}", argument)
            elif verb == "spawn":
                subprocess.Popen(["sleep", "300"], start_new_session=True)  # noqa: ASYNC220
            elif verb == "wait":
                await self.cancelled.wait()
        usage = schema.Usage(total_tokens=15, input_tokens=10, output_tokens=5, thought_tokens=2)
        if self.reports_usage:
            await self.send(schema.SessionUpdateTokenUsage(usage=usage))
        stop = "cancelled" if self.cancelled.is_set() else "end_turn"
        return acp.PromptResponse(stop_reason=stop)

    async def ask(self, id, kind):
        await self.send(
            schema.ToolCallStart(tool_call_id=id, title="Do it", kind=kind, raw_input={"path": "a"})
        )
        answer = await self.client.request_permission(
            session_id=self.session,
            tool_call=schema.ToolCallUpdate(tool_call_id=id),  # and nothing more
            options=OPTIONS,
        )
        chosen = getattr(answer.outcome, "option_id", "cancelled")
        self.log(f"{kind}: {chosen}")
        status = "completed" if "allow" in chosen else "failed"
        await self.send(schema.ToolCallProgress(tool_call_id=id, status=status))


asyncio.run(acp.run_agent(Agent()))
