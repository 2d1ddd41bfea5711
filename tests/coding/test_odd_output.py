"""Lines that fit a CLI's shape, and make no sense."""

import pytest

from tests.coding.fakes import SESSION, WIRES
from tests.fuzz import clis
from tests.fuzz.oracle import as_lines
from tests.support.damage import HUGE

pytestmark = pytest.mark.usefixtures("no_keeper")


@pytest.mark.parametrize("name", ["claude", "codex", "pi"])
def test_a_session_id_that_cannot_be_resumed_is_not_kept(name):
    wire = WIRES[name]
    output = as_lines([*wire.start(), *wire.say("Hi"), *wire.end("Hi")])
    clis.TARGETS[name][0](output.replace(SESSION.encode(), b"../x"))


def test_an_impossible_count_from_a_cli_is_ignored():
    wire, usage = WIRES["claude"], {"input_tokens": HUGE, "cache_read_input_tokens": HUGE}
    clis.TARGETS["claude"][0](as_lines([*wire.start(), *wire.end("Hi", usage=usage)]))
