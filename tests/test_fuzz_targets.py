"""The targets of `python -m tests.fuzz` still fit the library."""

import pytest

from tests.fuzz.__main__ import TARGETS, load


@pytest.mark.slow
@pytest.mark.parametrize("name", TARGETS)
def test_each_fuzz_target_takes_its_own_seeds(name, monkeypatch):
    monkeypatch.delenv("TRIO_AGENTS_WIRE", raising=False)
    monkeypatch.delenv("TRIO_AGENTS_WIRE_SERVICES", raising=False)
    check, seeds = load(name)
    every = list(seeds())
    some = every[:: len(every) // 4 + 1]
    assert some
    for seed in some:
        check(seed)
