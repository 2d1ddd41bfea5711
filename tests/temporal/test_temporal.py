"""The activity in Temporal's test environment. tests/live has it on a real server."""

import asyncio
import dataclasses
import datetime
import json
import threading
from typing import Annotated, NewType

import attrs
import pydantic
import pytest
import temporalio.activity
import trio
from temporalio.exceptions import ApplicationError
from temporalio.testing import ActivityEnvironment

from trio_agents import Agent, Budget, Context, ProviderError, ToolCall, aio, fallback, stage, tool
from trio_agents.store import Store
from trio_agents.temporal import activity
from trio_agents.testing import ScriptedModel


def wire(value):
    """``value`` as Temporal's converter hands it on."""
    return json.loads(json.dumps(value, sort_keys=True))


class Attempt:
    def __init__(self, after=None, **info):
        self.beats = []
        self.environment = env = ActivityEnvironment()
        details = wire(after.beats[-1]) if after else []
        timeout = datetime.timedelta(seconds=0.05)
        env.info = dataclasses.replace(
            env.info, heartbeat_details=details, heartbeat_timeout=timeout, **info
        )
        env.on_heartbeat = lambda *details: self.beats.append(details)

    async def start(self, function, request):
        async with asyncio.timeout(20):
            return wire(await self.environment.run(function, wire(request)))

    def run(self, function, request):
        return asyncio.run(self.start(function, request))

    def refused(self, function, request, message):
        with pytest.raises(ApplicationError, match=message) as caught:
            self.run(function, request)
        return caught.value


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


@attrs.frozen
class Order:
    day: datetime.date
    count: int


@stage
async def postpone(order: Order) -> Order:
    return Order(order.day + datetime.timedelta(days=1), order.count)


def clerk(refunds, **options):
    @tool(needs_approval=True)
    async def refund(cents: int) -> str:
        refunds.append(cents)
        return "refunded"

    def reply(request):
        if len(request.continuation.messages) == 1:
            return [ToolCall(id=f"c{n}", name="refund", arguments={"cents": n}) for n in (1, 2, 3)]
        return sorted(r.text for r in request.continuation.messages[-1].results)[0]

    return activity(
        Agent("clerk", model=ScriptedModel(reply, repeat=True), tools=[refund]), **options
    )


def test_typed_values_go_in_and_out_as_json():
    result = Attempt().run(activity(postpone), {"input": {"day": "2026-01-31", "count": 2}})
    assert (result["status"], result["pending"], result["snapshot"]) == ("completed", [], None)
    assert result["output"] == {"day": "2026-02-01", "count": 2}


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"input": {"day": "2026-01-31", "count": "2"}}, r"expected an integer.*count"),
        ("hello", "argument is invalid"),
        ({"input": 1, "snapshot": "{}"}, "argument is invalid"),
        ({"snapshot": "{"}, "damaged"),
        ({"snapshot": '{"version": 99}'}, "version 99"),
    ],
)
def test_a_bad_argument_is_refused_for_good(request_, message):
    assert Attempt().refused(activity(postpone), request_, message).non_retryable


def test_an_input_is_refused_if_its_type_has_a_rule_that_would_be_skipped():
    @stage
    async def pay(cents: NewType("Cents", Annotated[int, pydantic.AfterValidator(abs)])): ...

    assert Attempt().refused(activity(pay), {"input": -1}, "would not be enforced").non_retryable


def test_a_question_is_answered():
    @stage
    async def book(_: str, ctx: Context) -> str:
        return await ctx.ask("Which day?")

    paused = Attempt().run(activity(book), {"input": ""})
    decisions = {paused["pending"][0]["id"]: {"answer": "Monday"}}
    done = Attempt().run(activity(book), {"snapshot": paused["snapshot"], "decisions": decisions})
    assert done["output"] == "Monday"


def test_a_pause_is_returned_and_decided_in_parts():
    function = clerk(refunds := [])
    paused = Attempt().run(function, {"input": "refund me"})
    assert (paused["status"], paused["usage"]["requests"], refunds) == ("paused", 1, [])
    ids = {call["arguments"]["cents"]: call["id"] for call in paused["pending"]}
    one, two, three = ids[1], ids[2], ids[3]
    for decisions, message in [({"x": True}, "No call with"), ({one: {"cents": 1}}, "decision on")]:
        request = {"snapshot": paused["snapshot"], "decisions": decisions}
        assert Attempt().refused(function, request, message).non_retryable

    decisions = {one: True, two: {"arguments": {"cents": 20}}}
    paused = Attempt().run(function, {"snapshot": paused["snapshot"], "decisions": decisions})
    assert ([call["id"] for call in paused["pending"]], sorted(refunds)) == ([three], [1, 20])

    for denial, reason in (False, ""), ("Too late.", " Too late."):
        request = {"snapshot": paused["snapshot"], "decisions": {three: denial}}
        done = Attempt().run(function, request)
        assert done["output"] == f"The call was denied, and not run.{reason}"
        assert (done["usage"]["requests"], sorted(refunds)) == (2, [1, 20])


def test_a_retry_goes_on_from_the_last_heartbeat_and_keeps_it():
    ran = []

    @stage
    async def first(text: str) -> dict[str, int]:
        ran.append("first")
        return {"z": 1, "a": 2}

    @stage
    async def second(counts: dict[str, int], ctx: Context) -> list[str]:
        ran.append(ctx.idempotency_key)
        await trio.sleep(0.02)  # for heartbeats that no checkpoint of this attempt caused
        if len(ran) < 4:
            raise OSError("down")
        return list(counts)

    function, attempt = activity(first >> second), None
    for _ in range(2):
        with pytest.raises(OSError, match="down"):
            (attempt := Attempt(attempt)).run(function, {"input": ""})
    assert Attempt(attempt).run(function, {"input": ""})["output"] == ["z", "a"]
    assert ran == ["first", ran[1], ran[1], ran[1]]


def test_keys_belong_to_the_activity_even_if_no_heartbeat_arrived():
    @stage
    async def key(text: str, ctx: Context) -> str:
        return ctx.idempotency_key

    infos = {}, {"attempt": 2}, {"activity_id": "2"}, {"workflow_run_id": "2"}
    keys = [Attempt(**info).run(activity(key), {"input": ""})["output"] for info in infos]
    assert keys[0] == keys[1] and len(set(keys)) == 3


def test_a_long_step_heartbeats_and_cancellation_waits_for_its_cleanup():
    cleaning, may_end, ended, attempt = threading.Event(), threading.Event(), [], Attempt()

    @stage
    async def slow(text: str) -> None:
        try:
            await trio.sleep_forever()
        except trio.Cancelled:
            cleaning.set()
            with trio.CancelScope(shield=True):
                await trio.to_thread.run_sync(may_end.wait, 10)
            ended.append(temporalio.activity.info().activity_id)
            raise

    async def main():
        task = asyncio.create_task(attempt.start(activity(slow), {"input": ""}))
        await until(lambda: len(attempt.beats) > 5)
        attempt.environment.cancel()
        await until(cleaning.is_set)
        task.cancel()  # a second time, as when the worker shuts down too
        beats = len(attempt.beats)
        await until(lambda: len(attempt.beats) > beats + 5)
        assert not task.done()
        may_end.set()
        await asyncio.wait([task])
        assert task.cancelled() and ended == ["test"]

    asyncio.run(main())


def test_activities_share_one_trio_run():
    @stage
    async def which(text: str) -> int:
        tokens.append(trio.lowlevel.current_trio_token())
        return 0

    async def main():
        await asyncio.gather(*(Attempt().start(activity(which), {"input": ""}) for _ in range(3)))

    tokens = []
    asyncio.run(main())
    assert tokens == [tokens[0]] * 3


def test_it_is_the_run_of_aio_and_takes_asyncio_functions():
    @stage
    @aio.wrap
    async def check(text: str) -> bool:
        await asyncio.sleep(0)
        return await aio.call(trio.lowlevel.current_trio_token) is token

    token = asyncio.run(aio.call(trio.lowlevel.current_trio_token))
    assert Attempt().run(activity(check), {"input": ""})["output"] is True


def test_only_failures_that_may_pass_are_retried():
    def failure(reply, message, **options):
        function = activity(Agent("a", model=ScriptedModel(reply)), **options)
        return Attempt().refused(function, {"input": "hi"}, message)

    busy = failure(ProviderError("busy", retryable=True, retry_after=7), "busy")
    assert (busy.non_retryable, busy.next_retry_delay.seconds) == (False, 7)
    assert failure(ProviderError("bad key"), "bad key").non_retryable
    spent = failure("hello", "requests", budget=Budget(requests=0))
    assert (spent.non_retryable, spent.type) == (True, "BudgetExceeded")


@pytest.mark.parametrize(
    ("second", "final"),
    [
        (ProviderError("no credit"), True),
        (ProviderError("busy", retryable=True), False),
        (OSError("disk full"), False),
    ],
)
def test_a_race_that_all_lost_is_retried_only_if_one_could_yet_win(second, final):
    a = Agent("a", model=ScriptedModel(ProviderError("bad key")))
    flow = fallback(a, Agent("b", model=ScriptedModel(second)))
    error = Attempt().refused(activity(flow), {"input": "hi"}, "bad key")
    assert (error.type, error.non_retryable) == ("AllFailed", final)


def test_what_temporal_could_not_carry_fails_before_the_next_effect():
    ran = []
    big = stage(lambda text: "x" * 2000, name="big")
    after = stage(lambda text: ran.append(text), name="after")
    for flow, message in [
        (big >> after, "The snapshot has .* max_payload is 1,000"),
        (big, "The result has"),
        (stage(lambda text: object(), name="odd"), "output cannot be sent"),
    ]:
        attempt = Attempt()
        assert attempt.refused(
            activity(flow, max_payload=1000), {"input": ""}, message
        ).non_retryable
        assert all(len(json.dumps(beat)) < 1010 for beat in attempt.beats)
    assert not ran


def test_a_tools_own_heartbeat_does_not_replace_the_snapshot():
    @stage
    @aio.wrap
    async def report(text: str) -> str:
        temporalio.activity.heartbeat("halfway")
        return text

    attempt = Attempt()
    assert attempt.run(activity(report), {"input": "a"})["output"] == "a"
    assert attempt.beats and ("halfway",) not in attempt.beats


def test_with_a_store_a_pause_is_decided_by_key_and_a_retry_decides_nothing_twice(tmp_path):
    refunds, store = [], Store(tmp_path / "runs.db")
    run = clerk(refunds, store=store)
    paused = Attempt().run(run, {"key": "ticket", "owner": "ann", "input": "Refund me"})
    assert (paused["status"], paused["snapshot"]) == ("paused", None)
    request = {"key": "ticket", "decisions": {call["id"]: True for call in paused["pending"]}}
    done = Attempt(activity_id="second").run(run, request)
    paid = list(refunds)
    assert Attempt(activity_id="second", attempt=2).run(run, request) == done
    assert (done["status"], refunds, len(paid)) == ("completed", paid, len(paused["pending"]))
    assert trio.run(store.bind(postpone, "ticket").status).owner == "ann"
    assert Attempt().refused(run, {"input": "Hi"}, "key").non_retryable


def test_with_a_store_a_retry_goes_on_from_a_failure_but_not_from_a_stop(tmp_path):
    done, store = [], Store(tmp_path / "runs.db")

    @stage
    async def step(number: int) -> int:
        done.append(number)
        if done == [0, 1]:
            raise ConnectionError
        if number == 9:
            await store.bind(flow, "stopped").stop()
        return number

    flow = step.map(limit=1)
    run = activity(flow, store=store)
    with pytest.raises(ConnectionError):
        Attempt().run(run, {"key": "job", "input": [0, 1]})
    assert Attempt(attempt=2).run(run, {"key": "job", "input": [0, 1]})["output"] == [0, 1]
    for attempt in 1, 2:
        request = {"key": "stopped", "input": [9]}
        assert Attempt(attempt=attempt).refused(run, request, "was stopped").non_retryable
    assert done == [0, 1, 1, 9]


def test_with_a_store_a_stop_between_two_attempts_stands(tmp_path):
    done, store = [], Store(tmp_path / "runs.db")

    @stage
    async def fail(number: int) -> int:
        done.append(number)
        raise ConnectionError

    run, request = activity(fail, store=store), {"key": "job", "input": 1}
    with pytest.raises(ConnectionError):
        Attempt().run(run, request)
    trio.run(store.bind(fail, "job").stop)
    for again in request, {"key": "job"}:
        assert Attempt(attempt=2).refused(run, again, "was stopped").non_retryable
    assert done == [1]


def test_with_a_store_a_retry_touches_no_later_run_of_its_key(tmp_path):
    done, store = [], Store(tmp_path / "runs.db")

    @stage
    async def step(number: int) -> int:
        done.append(number)
        if len(done) != 2:
            raise ConnectionError
        return number

    run, first, second = activity(step, store=store), {"key": "job", "input": 1}, {"key": "job"}
    with pytest.raises(ConnectionError):
        Attempt().run(run, first)
    (resumed := Attempt(activity_id="second")).run(run, second)
    with pytest.raises(ConnectionError):
        Attempt(activity_id="third").run(run, {"key": "job", "input": 3})
    assert Attempt(attempt=2).run(run, first)["output"] == 1
    assert Attempt(resumed, activity_id="second", attempt=2).run(run, second)["output"] == 1
    assert done == [1, 1, 3]
