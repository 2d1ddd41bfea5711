import itertools
import json
import signal
import subprocess
import sys

import pytest

from tests.journal import worker
from trio_agents import Snapshot


def work(flow, store, kill_at=0):
    command = [sys.executable, "-W", "error", worker.__file__, flow, store, str(kill_at)]
    done = subprocess.run(command, stdout=subprocess.PIPE, timeout=60)
    assert done.returncode in (0, -signal.SIGKILL)
    return dict(lines := [json.loads(line) for line in done.stdout.splitlines()]), lines


@pytest.mark.slow
def test_decisions_reach_their_own_calls_in_a_new_process(tmp_path):
    store = tmp_path / "snapshot.json"
    before, _ = work("approval", store)
    snapshot = Snapshot.from_jsonable(json.loads(store.read_text()))
    ids = {call.name: call.id for call in snapshot.pending}
    store.write_text(
        json.dumps(snapshot.approve(ids["publish_a"]).deny(ids["publish_b"]).to_jsonable())
    )
    after, lines = work("approval", store)
    assert sorted(before) == ["count_a", "count_b"]
    assert [what for what, _ in lines] == ["publish_a", "output"]
    assert after["output"] == "<count_a>+<publish_a>+<count_b>+The call was denied, and not run."


@pytest.mark.slow
def test_a_process_killed_after_each_checkpoint_repeats_nothing_finished(tmp_path):
    """Each process saves the snapshot that it was given, makes one more, and is killed."""
    store, keys, finished = tmp_path / "snapshot.json", {}, set()
    marks = {"one": "<one>", "two": "<two>", "grow go": "go!", "grow go!": "go!!"}
    marks["grow last"] = "last!"
    for kills in itertools.count():
        seen, _ = work("crashing", store, kill_at=2 if store.exists() else 1)
        assert not finished & seen.keys()
        for what, key in seen.items():
            assert keys.setdefault(what, key) == key
        if "output" in seen:
            break
        finished |= {what for what, mark in marks.items() if mark in store.read_text()}
        assert kills < 60
    assert keys.pop("output") == ["<one>+<two>", "go!!", "last!"]
    assert keys.keys() == finished == marks.keys() and kills >= 8
