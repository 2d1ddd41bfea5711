"""A few hundred seeds. ``nox -s soak`` runs 50,000."""

import pytest

from tests.simulation.scenario import simulate

BATCH = 25


@pytest.mark.parametrize("first", range(0, 200, BATCH))
def test_all_promises_hold_whatever_happens(first):
    verdicts = map(simulate, range(first, first + BATCH))
    reports = [verdict.report() for verdict in verdicts if verdict.faults]
    if reports:
        pytest.fail("\n".join(reports), pytrace=False)


def test_a_seed_gives_the_same_history_again():
    for seed in range(10):
        assert simulate(seed) == simulate(seed)
