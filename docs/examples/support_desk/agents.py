"""A team of two. Each hands the conversation to the other when the subject changes."""

from typing import Literal

from trio_agents import Agent, Context, ToolError, team, tool, web

Item = Literal["kettle", "lamp"]


@web.page_tool
def choose_order() -> Item:
    """Show the customer their orders, and let them choose the one that they mean."""


def make_desk(model, shop, *middleware):
    # The customer confirms what the model asks for. What the shop allows is the tool's to check.
    @tool(needs_approval=True)
    async def refund(item: Item, ctx: Context) -> str:
        """Refund the customer's order of an item."""
        if (dollars := shop.refund(ctx.owner, item)) is None:
            raise ToolError(f"I have already refunded your {item}, so I cannot do it again.")
        return f"I have refunded ${dollars} for your {item}."

    def with_orders(_):
        orders = shop.orders(Context.current().owner)
        facts = (f"The {o['item']} costs ${o['dollars']} and is {o['status']}." for o in orders)
        return f"You work in a shop. Answer the customer in one sentence. {' '.join(facts)}"

    clerk = Agent("clerk", model=model, instructions=with_orders, middleware=middleware)
    return team(
        clerk.replace(name="orders", description="Knows prices and delivery dates."),
        clerk.replace(name="billing", description="Gives refunds.", tools=[choose_order, refund]),
    )
