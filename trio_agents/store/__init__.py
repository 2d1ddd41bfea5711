"""Conversations, unfinished runs and a model's notes, kept in SQLite or PostgreSQL."""

from trio_agents._extras import needs_extra

with needs_extra("store"):
    from trio_agents.store._bound import Bound
    from trio_agents.store._database import DatabaseFault
    from trio_agents.store._lease import Busy, LeaseLost, Stopped
    from trio_agents.store._status import Status
    from trio_agents.store._store import Store

__all__ = ["Bound", "Busy", "DatabaseFault", "LeaseLost", "Status", "Stopped", "Store"]
