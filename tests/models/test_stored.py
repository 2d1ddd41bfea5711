"""The files in stored/ were written by the first release. Every later one must open them."""

import contextlib
import json
import random
from pathlib import Path

import pytest

from tests.models.wire import CLASSES, HELLO, SIGNATURE, encode, mangle
from tests.support.server import KEY
from trio_agents import AgentError, Continuation

pytestmark = pytest.mark.parametrize(
    "model", [cls("test-model", api_key=KEY) for cls in CLASSES], ids=repr
)


def stored(model):
    return json.loads((Path(__file__).parent / f"stored/{model.provider}-1.json").read_bytes())


async def test_version_1_opens_and_goes_on_with_its_hidden_state(model):
    loaded = Continuation.from_jsonable(stored(model), expected_provider=model.provider)
    assert [call.arguments for call in loaded.messages[2].tool_calls] == [{"n": 1}, {"n": 2}]
    sent = json.dumps(await encode(model, loaded.with_messages([*loaded.messages, *HELLO])))
    assert all(text in sent for text in (SIGNATURE, "Be brief.", "iVBORw0KGgo=", "No.", "Done."))


@pytest.mark.slow
async def test_mangled_data_gives_our_own_error_or_a_request(model):
    rng, data, sent = random.Random(0), stored(model), 0
    for _ in range(150):
        with contextlib.suppress(AgentError):
            await encode(model, Continuation.from_jsonable(mangle(data, rng)))
            sent += 1
    assert 10 < sent < 140
