"""Runs one attempt: load the state, call the code, and hand the result to the committer."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import msgspec
from msgspec.structs import replace

from stepworker.errors import DatabaseError, InvalidInput, WorkerError
from stepworker.rules import arrival, path
from stepworker.rules.records import Move, Result, Row
from stepworker.runtime import results
from stepworker.runtime.attachments import AttachmentWriter
from stepworker.runtime.attempts import Attempt, Attempts
from stepworker.runtime.commit_queue import CommitQueue
from stepworker.runtime.committer import Commit, decide
from stepworker.runtime.hooks import NO_HOOKS, Hooks
from stepworker.runtime.lease import Lease
from stepworker.runtime.output import OutputWriter
from stepworker.runtime.threads import EventLoop, ThreadPool, watch_threads
from stepworker.runtime.transactions import NoConnection, Transactions
from stepworker.store.database import Pool
from stepworker.workflow import contents
from stepworker.workflow.context import Context
from stepworker.workflow.items import json_of
from stepworker.workflow.values import describe

_POLL_SECONDS = 0.02


class Executor:
    def __init__(
        self,
        attempts: Attempts,
        lease: Lease,
        queue: CommitQueue,
        threads: ThreadPool,
        loop: EventLoop,
        transactions: Transactions,
        hooks: Hooks,
        *,
        pool: Pool,
        output: OutputWriter,
        attachments: AttachmentWriter,
        context: Callable[[Attempt, Any], Context],
        on_move: Callable[[Row, Move, Row], None],
    ) -> None:
        self._attempts, self._lease, self._queue, self._threads, self._loop = attempts, lease, queue, threads, loop
        self._transactions, self._hooks, self._pool = transactions, hooks, pool
        self._output, self._context, self._on_move = output, context, on_move
        self._attachments = attachments

    def start(self, claimed: list[Row]) -> None:
        self._dispatch(self._attempts.take(claimed))

    def after_commit(self, commits: Sequence[Commit]) -> None:
        """Go on with the jobs that stay here."""
        self._dispatch(self._attempts.commit([(attempt, row) for attempt, _, row in commits]))
        for attempt, move, row in commits:
            self._on_move(attempt.job, move, row)

    def _dispatch(self, attempts: list[Attempt]) -> None:
        in_threads: list[tuple[Callable[[Attempt], None], Attempt]] = []
        for attempt in attempts:
            if attempt.began.started_at is None:
                in_threads.append((self._prepare, attempt))
            elif attempt.step.transaction:
                in_threads.append((self._run_in_transaction, attempt))
            elif attempt.function.is_async:
                self._loop.submit(self._run_async(attempt))
            else:
                in_threads.append((self._run, attempt))
        self._threads.submit_all(in_threads)

    def _finish(self, attempt: Attempt, outcome: Result | Move) -> None:
        if self._attempts.finish(attempt, outcome):
            self._queue.put(attempt)

    def _prepare(self, attempt: Attempt) -> None:
        job, move = attempt.job, None
        attempt.knows_all_fields = False  # An upgrade or a kept result may bring others.
        if not attempt.must_wait:
            with suppress(DatabaseError), contents.keeping():  # An upgrade may make attachments.
                prepared = arrival.prepare(job, attempt.flow, self._count_children(job))
                if named := contents.named_in(json_of(prepared.state)):
                    attempt.attached = named, {}
                    self._attachments.store_result(attempt, refuse=False)
                move = prepared
        self._finish(attempt, move or Move(replace(job, status="scheduled"), delay=1))

    def _count_children(self, job: Row) -> dict[str, int]:
        if (fan_out := job.memory.children) is None or not path.awaits_children(job):
            return {}
        with self._pool.session() as session:
            return dict(session.all("children_count", job_id=fan_out.job_id, seq=fan_out.seq))

    def _run(self, attempt: Attempt) -> None:
        self._finish(attempt, self._call(attempt, None))

    async def _run_async(self, attempt: Attempt) -> None:
        try:
            # Until its threads end, a once step may still take effect, and a limited one still uses its permit.
            threads = watch_threads() if attempt.began.once or attempt.has_permits else None
            result = await self._call_async(attempt, None)
            while threads and result.ending != "returned":
                with suppress(asyncio.CancelledError):  # One that was meant for the step can arrive after its end.
                    await asyncio.sleep(_POLL_SECONDS)
            self._finish(attempt, result)
        except Exception as error:
            self._threads.on_fault(error)

    def _run_in_transaction(self, attempt: Attempt) -> None:
        """The result is committed here, with the step's own writes. Only a failure goes to the committer."""
        finished = counts = False
        result, row = results.NOT_CALLED, None
        try:
            with self._transactions.open(attempt) as transaction:
                if attempt.step.function.is_async:
                    result = self._loop.run(self._call_async(attempt, transaction.connection))
                else:
                    result = self._call(attempt, transaction.connection)
                if result.ending == "returned":
                    transaction.end_of_step()
                    finished, counts = True, self._attempts.finish(attempt, result)
                if counts and attempt.outputs:
                    with self._pool.session() as session:
                        self._output.flush(session)
                if counts and (job := transaction.lock(attempt.job)):
                    self._attempts.redecide(attempt, job=job)
                    attempt.unconfirmed = decide(attempt, self._attempts, self._lease)
                    row = transaction.commit_with(attempt.unconfirmed)
        except NoConnection as error:
            result = Result("interrupted", str(error), called=False, after=error.seconds)
        except Exception as error:
            # If it was the commit's reply that got lost, the token refuses this failure and recovery finds the result.
            result, row = Result("raised", f"the transaction failed: {describe(error)}", called=attempt.called), None
        if row and attempt.unconfirmed:
            self.after_commit([(attempt, attempt.unconfirmed, row)])
        elif counts:
            self._attempts.redecide(attempt, outcome=results.rolled_back(result))
            self._queue.put(attempt)
        elif not finished:
            self._finish(attempt, result)

    def _call(self, attempt: Attempt, connection: Any) -> Result:
        arguments = self._load(attempt)
        if isinstance(arguments, Result):
            return arguments
        try:
            context, hooks = self._set_up(attempt, connection)
            with hooks:
                while (begun := self._begin(attempt)) is None:
                    time.sleep(_POLL_SECONDS)
                if not begun:
                    return results.NOT_CALLED
                result = results.returned(attempt, attempt.function.call(*arguments, **context))
                if attempt.attached:
                    self._store_attachments(attempt)
                return result
        except BaseException as error:
            return results.raised(attempt, error)

    async def _call_async(self, attempt: Attempt, connection: Any) -> Result:
        attempt.task = asyncio.current_task()
        try:
            arguments = self._load(attempt)
            if isinstance(arguments, Result):
                return arguments
            context, hooks = self._set_up(attempt, connection)
            with hooks:
                while (begun := self._begin(attempt)) is None:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_SECONDS)
                if not begun:
                    return results.NOT_CALLED
                result = results.returned(attempt, await attempt.function.call(*arguments, **context))
                if attempt.attached:
                    await asyncio.to_thread(self._store_attachments, attempt)
                return result
        except BaseException as error:
            return results.raised(attempt, error)
        finally:
            attempt.task = None

    def _store_attachments(self, attempt: Attempt) -> None:
        try:
            self._attachments.store_result(attempt)
        except (WorkerError, OSError) as error:
            raise results.Unstorable(f"an attachment cannot be stored: {error}") from None

    def _begin(self, attempt: Attempt) -> bool | None:
        """The last check before the code is called. None while the lease is unsure, and may yet be renewed."""
        worker = attempt.began.worker
        if self._lease.covers(worker):
            return self._attempts.begin(attempt)
        return None if worker == self._lease.name and attempt.open else False

    def _load(self, attempt: Attempt) -> tuple[Any, ...] | Result:
        """What to call the code with, or why it is not called."""
        job, codec = attempt.began, attempt.flow.codec
        if not attempt.open:
            return results.NOT_CALLED
        if job.apart and job.apart.damage:
            return Result("fail", job.apart.damage, called=False)
        try:
            if carried := attempt.carried:
                attempt.carried, attempt.given = None, carried if carried.cut.whole is job.state else None
            attempt.state = state = attempt.given.take() if attempt.given else codec.load(job.state)
            attempt.knows_all_fields = attempt.knows_all_fields or not codec.has_unknown_fields(job.state, state)
            if attempt.step.payload and (signal := path.past_of(job, attempt.flow.graph).signal):
                return state, attempt.step.payload.load(msgspec.json.encode(signal.payload))
        except BaseException as error:
            return Result("fail", str(error) if isinstance(error, InvalidInput) else describe(error), called=False)
        return (state,)

    def _set_up(self, attempt: Attempt, connection: Any) -> tuple[dict[str, Context], AbstractContextManager[None]]:
        """The keyword arguments of the code, and what to call it within."""
        takes_context = attempt.function.takes_context
        if not (takes_context or self._hooks.of(attempt.flow.name)):
            return {}, NO_HOOKS
        context = self._context(attempt, connection)
        return {"ctx": context} if takes_context else {}, self._hooks.around(context)
