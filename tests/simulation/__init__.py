"""One seeded simulation that crosses every feature.

Most faults lie where two features meet, and nobody can write a test for every pair. So a seed picks
a flow, a way to run it, what two users do, and what goes wrong meanwhile. It all runs on Trio's
virtual clock, in one thread, with a seeded scheduler. So a seed that fails does so again.

=============  ====================================================================================
`flows`        Random compositions, as data; what each may give; and the real stages for them.
`world`        All that is outside the library: the history, the effects, and what users have said.
`models`       A model that follows a plan, and looks at every request as a provider would.
`machines`     Processes that share a database, and can lose it, be replaced, or die.
`mishaps`      What goes wrong, and when.
`ways`         Users, and the first two ways to run a flow: a session and a store.
`served`       Users of a serving block.
`chats`        Users at a chat.
`pages`        The clients of the two chat protocols.
`checks`       What must be true afterwards.
`scenario`     From a seed to its verdict.
=============  ====================================================================================

To see the whole history of a seed: ``python -m tests.simulation SEED 1 --history``.
"""
