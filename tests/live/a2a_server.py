"""A process that serves a flow over A2A: give it a listening socket, a store and a ledger."""

import sys

import hypercorn.trio
import trio

from trio_agents import Context, a2a, stage
from trio_agents.store import Store


@stage
async def charge(order: str) -> str:
    async with await trio.open_file(sys.argv[3], "a") as ledger:
        await ledger.write(f"{order}\n")
    return order


@stage
async def ship(order: str, ctx: Context) -> str:
    await ctx.emit("Shipping")
    if not await trio.Path(f"{sys.argv[3]}.go").exists():
        await trio.sleep_forever()
    return f"{order}: {await ctx.ask('Where to?', str)}"


async def main(descriptor, where, _):
    config = hypercorn.Config()
    config.bind, config.errorlog = f"fd://{descriptor}", None
    store = Store(where, lease=2)
    async with a2a.serve(charge >> ship, url="http://a", store=store, approvals=True) as app:
        await hypercorn.trio.serve(app, config)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
