"""A sample of the steps. ``tests/live/test_services.py`` tries every one."""

import pytest

from tests.services.fakes import FakeAnthropic
from tests.services.teardown import MODES, cancel_at_every, fail_at_every_call

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("mode", MODES)
def test_a_block_that_is_cancelled_leaves_nothing(vendor, mode):
    assert cancel_at_every(11, vendor, mode, lose_replies=True) > 20


def test_a_block_that_fails_at_any_call_leaves_nothing():
    assert fail_at_every_call(FakeAnthropic, "batch") >= 2
