"""Coding CLIs as models for the one agent loop.

A `Dialect` knows one CLI: its arguments, and what its lines of output mean. Each has a file of its
own. The `runner` launches any of them, with a `prompt` and with what `needs` says that it must
have. `tool_server` lets it call our tools, and `agents` has the public classes.
"""
