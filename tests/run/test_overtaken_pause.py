"""A cancellation that comes just as a run pauses."""

import trio

from trio_agents import Agent, ProviderError, stage
from trio_agents.testing import ScriptedModel


async def test_the_last_checkpoint_has_all_that_was_spent(autojump_clock):
    async def fail(request):
        session.pause()
        raise ProviderError("Busy.", status=503, retryable=True)

    @stage
    async def flow(input: str) -> str:
        try:
            return await asker(input)
        finally:
            scope.cancel()
            await trio.lowlevel.cancel_shielded_checkpoint()

    model = ScriptedModel(fail, "Done.")
    model.retries = 1
    saved, asker = [], Agent("a", model=model)
    with trio.CancelScope() as scope:
        async with flow.session("Hi", on_checkpoint=saved.append) as session:
            await session.result()
    assert session.ending is None
    assert (await flow.run(saved[-1])).usage.requests == 2
