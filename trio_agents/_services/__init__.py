"""Prices, shared sources and batches. `trio_agents.middleware` exports them.

How it works
------------
The three depend on each other: a batched request has its own price, and needs its sources for
longer. So they are not hooks that stand wherever the list puts them. Each adds itself to one
`Route` (``route.py``), which sends every request in the same order:

    prices -> every ``respond`` hook -> sources -> delivery, by a job or directly

Prices are outermost, so that a reply which a hook makes up or replays has a price too. Delivery is
innermost, so that to a hook, and to an agent, a batch is only a very slow model. That is why
guards, tool loops, retries and typed output work unchanged.

A batched request is a `Ticket` (``batch.py``). It joins a queue, which waits for a quiet moment,
takes what the budget has room for, and cuts that into jobs. Each job has a task (``jobs.py``) that
creates it, polls it, reads its results, and at last removes it from the provider. A ticket has a
*claim* on its job, and a job with no claims left is removed at once. The claim lasts until the
hooks have passed the reply: until then the provider has the only copy, and we store none.

A run may pause or be killed while its jobs go on. Then its snapshot holds a `Job` for each, and
each waiting agent a note of its job and its number there. Both are saved before the job is
created. When the run resumes, the agent makes its request again, and the note leads it to the old
job in place of the queue.

Uploads and caches (``remote.py``) are held in the same way, by a block (``sources.py``) and by the
jobs that read them, and go with the last holder. The work that requests share is done by a
block's own tasks (``tasks.py``). All of it reaches a run only through `Context`.
"""
