"""The default local model is too weak to choose a tool, so this chooses for it, by keywords.

No other model needs it.
"""

from typing import get_args

import attrs
from agents import Item

from trio_agents import Middleware, Settings
from trio_agents.messages import UserMessage

# Or it would copy the calls that it has seen.
ONE_SENTENCE = Settings(temperature=0, extra={"grammar": 'root ::= [A-Z] [^.<]{0,150} "."'})


class Steer(Middleware):
    async def request(self, ctx, request, proceed):
        if (choice := next_tool(ctx.stage.name, request.continuation.messages)) is None:
            return await proceed(attrs.evolve(request, tools=(), settings=ONE_SENTENCE))
        settings = Settings(temperature=0, tool_choice=choice)
        return await proceed(attrs.evolve(request, settings=settings))


def next_tool(agent, messages):
    asked = [message for message in messages if isinstance(message, UserMessage)][-1]
    done = None if messages[-1] is asked else messages[-1].results[0].name
    words = asked.text.lower()
    wanted = "billing" if "refund" in words else "orders"
    if agent != wanted:
        return f"transfer_to_{wanted}"
    if wanted == "orders" or done == "refund":
        return None
    if done == "choose_order" or any(item in words for item in get_args(Item)):
        return "refund"
    return "choose_order"
