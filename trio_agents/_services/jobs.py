"""The task that looks after one job, from its creation to its removal."""

from __future__ import annotations

import abc
import contextlib
import copy
import functools
import math
from collections.abc import Collection, Iterable

import attrs
import trio

from trio_agents import AgentError, CompositionError, Context, ProviderError, Snapshot
from trio_agents._nursery import open_nursery, raise_first
from trio_agents._services.remote import (
    Creation,
    InDoubt,
    RemoteFile,
    account_of,
    new_tag,
    release_all,
)
from trio_agents._services.tasks import SharedTasks, cleaning_up, logger, own_copy
from trio_agents._values.requests import Job, Model
from trio_agents.models._shared.services import (
    DAY,
    HOUR,
    Account,
    JobState,
    Outcome,
    Unidentifiable,
    not_run,
)
from trio_agents.models._shared.vendors import resolve

LIFETIME = 2 * DAY
"""Of whatever a job reads. No provider lets a job run for longer."""

MAX_FAILED_POLLS = 30

_GRACE = 5.0


class Later(Exception):
    """The request has no outcome yet, and its run is not to wait for one."""


@attrs.define(eq=False, auto_exc=True)
class SendAgain(Exception):
    """Nothing was run or paid for: the run was killed first, or the provider's queue was full."""

    refusal: ProviderError | None = None
    cap: float = math.inf
    """How many tokens that queue holds."""


@attrs.define(eq=False)
class Throttle:
    """How many requests a job may have, once a provider has turned one away for want of room.

    An account can queue only so many tokens for a model, and nothing says how many are free. So
    from then on jobs go one at a time: smaller after each refusal, and larger after each success.
    """

    limit: float = math.inf
    full_since: float = math.inf
    queued: set[str] = attrs.Factory(set)
    """Our own jobs that the block is waiting for. Each will make room when it ends."""

    def accepted(self) -> None:
        self.limit = self.limit * 1.5 + 1
        self.full_since = math.inf

    def refused(self, requests: int) -> float:
        """Gives the seconds for which nothing has been accepted."""
        self.limit = min(self.limit, max(requests // 2, 1))
        self.full_since = min(self.full_since, trio.current_time())
        return trio.current_time() - self.full_since


@attrs.frozen
class Terms:
    """How a job is to be looked after."""

    account: Account
    throttle: Throttle
    tasks: SharedTasks
    wait: bool
    poll: float
    owner: Context | None
    """Within the run whose snapshots name the job. Without one, a job may serve many runs."""

    @property
    def is_saved(self) -> bool:
        return self.owner is not None and self.owner.jobs.is_saved


class OpenJob(abc.ABC):
    is_inherited = False

    def __init__(self, terms: Terms, record: Job, claims: Iterable[int]) -> None:
        self.id = record.id
        self.is_lost = False
        """Whether it may be running, though we cannot tell it from other programs' jobs."""
        self._terms = terms
        self._record = record
        self._claims = set(claims)
        self._files: list[RemoteFile] = []
        self._creation = Creation(record.id, record.remote_id)
        self._state = JobState("running")
        self._outcomes: dict[str, Outcome] = {}
        self._error: Exception | None = None
        self.keeps_claims = False
        """Whether the job goes on, though its requests have been told `Later`, or an error."""
        self.submitted = trio.Event()
        """Set once a snapshot could find it again, or it has been ``decided``."""
        self.decided = trio.Event()
        self.let_go = trio.Event()
        """Set once its task has ended, and it is removed or left to a snapshot."""
        self._scope = trio.CancelScope()

    # For the requests

    def claim(self, number: int, terms: Terms) -> None:
        """For a request that comes back to the job."""
        self._claims.add(number)

    async def outcome(self, number: int) -> Outcome:
        """What became of one request. Or this raises what befell the whole job."""
        await self.decided.wait()
        if self._error is not None:
            raise own_copy(self._error)
        outcome = self._outcomes.get(str(number))
        if outcome is None:
            outcome = not_run(self._state.phase, self._state.reason)
        return copy.copy(outcome) if isinstance(outcome, ProviderError) else outcome

    def release(self, number: int) -> None:
        """The request has had its outcome, or no longer wants it."""
        self._claims.discard(number)
        if not self._claims:
            self._drop()

    # The task

    async def tend(self) -> None:
        owner = self._terms.owner
        try:
            async with open_nursery() as nursery:
                if owner is not None:
                    nursery.start_soon(self._end_with, owner)
                with self._scope:
                    try:
                        await self._work()
                    except Exception as error:
                        self._decide(error)
                    await trio.sleep_forever()
                nursery.cancel_scope.cancel()
        finally:
            self._decide(self._terms.tasks.closed())
            await self._end()

    @abc.abstractmethod
    async def _work(self) -> None: ...

    async def _end_with(self, owner: Context) -> None:
        await owner.jobs.wait_for_end()
        self._scope.cancel()

    def _decide(self, error: Exception | None) -> None:
        self._terms.throttle.queued.discard(self.id)
        if not self.decided.is_set():
            self._error = error
            self.keeps_claims |= isinstance(error, Later)
            self.submitted.set()
            self.decided.set()

    def _drop(self) -> None:
        owner = self._terms.owner
        if owner is not None:
            owner.jobs.drop(self.id)
        # If a resumed run fails with nothing saved, the old snapshot is all there is, and it
        # needs the job. So then the job's end has to wait for the run's.
        if not self.is_inherited or self._terms.is_saved:
            self._scope.cancel()

    async def _save(self) -> None:
        owner = self._terms.owner
        if owner is not None and self._claims:
            self._record = attrs.evolve(self._record, remote_id=self._creation.made)
            await owner.jobs.save(self._record)

    async def _follow(self) -> None:
        """Poll until the job ends, and read its results."""
        failures = 0
        while True:
            try:
                if await self._collect():
                    self._decide(None)
                    return
                failures = 0
            except ProviderError as error:
                failures += 1
                if not (error.retryable and self._terms.wait) or failures == MAX_FAILED_POLLS:
                    raise self._unreachable(error) from error
            if not self._terms.wait:
                raise Later
            await trio.sleep(self._terms.poll)

    async def _collect(self) -> bool:
        id = self._creation.made
        assert id is not None
        account = self._terms.account
        self._state = await account.perform(account.poll, id)
        if self._state.phase == "running":
            return False
        if self._state.cap is not None:
            await self._make_way(
                account.shown(not_run("failed", self._state.reason)), self._state.cap
            )
        self._terms.throttle.accepted()
        numbers = set(map(str, range(min(self._record.requests, account.MAX_REQUESTS))))

        def put(number: str, outcome: Outcome) -> None:
            if number in numbers:
                self._outcomes[number] = outcome

        await account.perform(account.results, id, self._state, put)
        return True

    async def _make_way(self, refusal: ProviderError, cap: float = math.inf) -> None:
        """The provider has no room for the job. This raises `SendAgain`."""
        waited = self._terms.throttle.refused(self._record.requests)
        self.keeps_claims = False
        if waited > DAY and self._record.requests == 1:
            cap = 0  # so that the request gives up
        elif self._terms.wait and self._record.requests == 1:  # others' jobs must end first
            await trio.sleep(min(waited, HOUR))
        raise SendAgain(refusal, cap)

    def _unreachable(self, error: ProviderError) -> ProviderError:
        """Never retryable, since to try again would be to pay for the requests twice."""
        if error.status == 404:
            self.keeps_claims = False
            return ProviderError(
                f"The provider does not have {self}, or its results. It was collected by an "
                "earlier resumption, or cancelled, or made with another key, or it is too old. "
                "Resume the newest snapshot, with the key that made it.",
                status=404,
            )
        self.keeps_claims |= self._terms.is_saved
        advice = " Resume the run to ask again." if self.keeps_claims else ""
        return ProviderError(f"Could not ask after {self}: {error}{advice}", status=error.status)

    def _give_up_on(self) -> ProviderError:
        self.is_lost = True
        self.keeps_claims = False
        message = (
            f"It is not known whether {self} was created, with {self._record.requests} requests "
            f"for {self._record.model}. If the provider's console shows it, cancel it there. "
            "Its requests are sent again only if you run the flow again."
        )
        logger.warning("%s", message)
        return ProviderError(message)

    async def _end(self) -> None:
        owner = self._terms.owner
        if owner is not None and self.id not in owner.jobs.records:
            # Until that is saved, a kill would bring the run back for this job's results.
            with cleaning_up(lambda: f"Could not save that {self} is done with"):
                await owner.jobs.checkpoint()
        if owner is not None and owner.jobs.is_owned(self.id, is_inherited=self.is_inherited):
            return
        with cleaning_up(lambda: f"Could not cancel or delete {self}"):
            try:
                id = await self._resolve()
            except Unidentifiable:
                if not self.is_lost:
                    self._give_up_on()
            else:
                if id is not None:
                    await remove(self._terms.account, id, self._state)
                elif self._creation.in_doubt:
                    logger.warning("Found no trace of %s. It was probably never made.", self)
        await release_all(self._files, self.id)

    async def _resolve(self) -> str | None:
        return await self._creation.resolve(self._terms.account, self._terms.account.find_job)

    def __str__(self) -> str:
        name = self._creation.made or f"tagged {self.id}"
        return f"the batch job {name} at {self._record.provider}"


class NewJob(OpenJob):
    """One that this block creates."""

    def __init__(self, terms: Terms, lines: list[bytes], reads: Collection[RemoteFile]) -> None:
        model = terms.account.model
        record = Job(id=new_tag(), provider=model.provider, model=model.name, requests=len(lines))
        super().__init__(terms, record, range(len(lines)))
        self._lines = lines
        for file in reads:
            file.holders.add(self.id)
            self._files.append(file)

    async def _work(self) -> None:
        try:
            await self._submit()
        except AgentError as error:
            error.was_sent = self.is_lost
            raise
        finally:
            self._lines = []
        if not self._terms.wait:
            raise Later
        self.submitted.set()
        await trio.sleep(self._terms.poll)
        await self._follow()

    async def _submit(self) -> None:
        account = self._terms.account
        file = None
        content = account.input_file(self._lines)
        if content is not None:
            upload = RemoteFile(account, self.id)
            self._files.append(upload)
            await upload.upload(content, LIFETIME)
            file = upload.remote.id
        self._record = attrs.evolve(
            self._record,
            files=tuple(each.remote.id for each in self._files if not each.is_cache),
            caches=tuple(each.remote.id for each in self._files if each.is_cache),
        )
        await self._save()  # first, so that no kill leaves a job of which the run knows nothing
        make = functools.partial(account.create_job, self._lines, file, self.id)
        try:
            await self._creation.attempt(account, make, account.find_job, _GRACE)
        except InDoubt as doubt:
            raise self._give_up_on() from doubt.error
        except ProviderError as error:
            # Gemini and Anthropic say at once that their queue is full. They say the same to a key
            # that may have no jobs at all, so one request waits only if room is sure to come.
            may_fit = self._record.requests > 1 or self._terms.throttle.queued
            if error.status == 429 and error.retryable and may_fit:
                await trio.sleep(self._terms.poll if self._terms.wait else 0)
                await self._make_way(error)
            raise
        self._terms.throttle.queued.add(self.id)
        await self._save()


class OldJob(OpenJob):
    """One that a snapshot brought. It is asked after only when a request comes back for it."""

    is_inherited = True

    def __init__(self, terms: Terms, record: Job, claims: Iterable[int]) -> None:
        super().__init__(terms, record, claims)
        self._creation.in_doubt = record.remote_id is None
        self._asked = trio.Event()
        self._files = files_of(record, terms.account)
        self.keeps_claims = True
        self.submitted.set()
        if not self._claims:
            self._drop()

    def claim(self, number: int, terms: Terms) -> None:
        super().claim(number, terms)
        if not self._asked.is_set():
            # A run may have two keys at one provider.
            self._terms = attrs.evolve(self._terms, account=terms.account, throttle=terms.throttle)
            for file in self._files:
                file.account = terms.account
            self._asked.set()

    async def _work(self) -> None:
        await self._asked.wait()
        if self._creation.made is None:
            await self._identify()
        await self._follow()

    def _decide(self, error: Exception | None) -> None:
        if error is None:
            self.keeps_claims = False
        super()._decide(error)

    async def _identify(self) -> None:
        try:
            id = await self._resolve()
        except Unidentifiable:
            raise self._give_up_on() from None
        except ProviderError as error:
            raise self._unreachable(error) from error
        if id is None:
            self._creation.in_doubt = False
            self.keeps_claims = False
            raise SendAgain
        await self._save()


def files_of(job: Job, account: Account) -> list[RemoteFile]:
    files = [RemoteFile.take_over(account, job.id, id, is_cache=False) for id in job.files]
    return files + [RemoteFile.take_over(account, job.id, id, is_cache=True) for id in job.caches]


async def remove(account: Account, id: str, state: JobState) -> None:
    """Ask that a job be cancelled, without waiting for that. If it has ended, delete it."""
    if state.phase == "running":
        refusal = None
        try:
            await account.perform(account.cancel, id)
        except ProviderError as error:
            if error.status == 404:
                return
            refusal = error  # which is no matter if it has just ended
        with contextlib.suppress(ProviderError):
            state = await account.perform(account.poll, id)
        if state.phase == "running":
            if refusal is not None:
                raise refusal
            return
    await account.perform(account.discard, id, state)


# A snapshot's jobs can be asked after, and cancelled, without resuming it.


async def status(snapshot: Snapshot, models: Iterable[Model | str]) -> dict[str, str]:
    return {job.id: await _phase(job, account) for job, account in _accounts(snapshot, models)}


async def _phase(job: Job, account: Account) -> str:
    try:
        id = await _remote_id(job, account)
        if id is None:
            return "missing"
        return (await account.perform(account.poll, id)).phase
    except Unidentifiable:
        return "unknown"
    except ProviderError as error:
        if error.status == 404:
            return "missing"
        raise


async def cancel(snapshot: Snapshot, models: Iterable[Model | str]) -> None:
    jobs = _accounts(snapshot, models)
    # All are held before any is released, since jobs share what they read.
    files = [files_of(job, account) for job, account in jobs]
    errors = []
    for (job, account), held in zip(jobs, files, strict=True):
        try:
            id = await _remote_id(job, account)
            if id is not None:
                await remove(account, id, JobState("running"))
        except Unidentifiable:
            logger.warning("Cannot cancel the batch job tagged %s: its id never came.", job.id)
        except ProviderError as error:
            errors.append(error)
            continue
        await release_all(held, job.id)
    if errors:
        raise_first(errors)


async def _remote_id(job: Job, account: Account) -> str | None:
    return job.remote_id or await account.perform(account.find_job, job.id)


def _accounts(snapshot: Snapshot, models: Iterable[Model | str]) -> list[tuple[Job, Account]]:
    if not isinstance(snapshot, Snapshot):
        raise CompositionError(
            f"This takes a Snapshot first, and then its models; got {type(snapshot).__name__}."
        )
    accounts = list(filter(None, (account_of(resolve(model)) for model in models)))
    found = []
    for job in snapshot.jobs:
        there = [account for account in accounts if account.model.provider == job.provider]
        if not there:
            raise CompositionError(
                f"The snapshot has a job for {job.provider}:{job.model}, and no key. "
                "Give that model after the snapshot."
            )
        named = [account for account in there if account.model.name == job.model]
        found.append((job, (named or there)[0]))
    return found
