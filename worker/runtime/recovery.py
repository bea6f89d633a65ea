"""What a worker does when the database does not have a job as the worker expected.

The causes are a reply that was lost, a cancel, a rescue, and a failover. In every case the worker lets go of a job, or
takes one, only on rows that `jobs.read_confirmed` has read. A commit that can merely be seen may yet be lost.
"""

from collections.abc import Callable, Iterator, Sequence

from stepworker.rules import outcomes
from stepworker.rules.records import Move, Result, Row
from stepworker.runtime.attempts import Attempt, Attempts
from stepworker.runtime.commit_queue import CommitQueue
from stepworker.runtime.lease import Lease
from stepworker.runtime.refusals import Refusals
from stepworker.store import jobs
from stepworker.store.session import Session
from stepworker.store.stopping import Graphs

_MOST_UNANSWERED = 10_000


class Recovery:
    def __init__(
        self,
        attempts: Attempts,
        lease: Lease,
        queue: CommitQueue,
        refusals: Refusals,
        *,
        start: Callable[[list[Row]], None],
        on_commit: Callable[[Sequence[tuple[Attempt, Move, Row]]], None],
        on_move: Callable[[Row, Move, Row], None],
    ) -> None:
        self._attempts, self._lease, self._queue, self._refusals = attempts, lease, queue, refusals
        self._start, self._on_commit, self._on_move = start, on_commit, on_move
        self._unanswered: dict[int, int] = {}  # by job, the token of a start that we sent and never heard of again

    def after_miss(self, session: Session, missed: dict[Attempt, Move]) -> Iterator[Attempt]:
        """For the committer: these moves did not apply. Yields each attempt once it has been dealt with."""
        rows = jobs.read_confirmed(session, [attempt.job.id for attempt in missed], self._lease.name)
        for attempt, move in missed.items():
            sent, row = attempt.job, rows.get(attempt.job.id)
            if row and is_same_claim(row, sent):
                self._try_again(attempt, row)
            elif row and _came_of(row, sent, earlier := attempt.unconfirmed or move):
                self._on_commit([(attempt, earlier, row)])  # It applied when it was first sent, and the reply was lost.
            else:
                self._attempts.lose(attempt)
            yield attempt

    def _try_again(self, attempt: Attempt, row: Row) -> None:
        if row.seq == attempt.job.seq:  # Another transaction has the row locked.
            self._queue.retry(attempt, first=0.02, longest=0.5)
        elif isinstance(attempt.outcome, Result):  # An event was logged meanwhile, such as an early signal.
            self._attempts.redecide(attempt, job=row)
            self._queue.put(attempt)
        else:  # The same, for a job that was being prepared. It is prepared again.
            self._on_commit([(attempt, Move(row), row)])

    def sending_starts(self, moves: Sequence[Move]) -> None:
        """For the claimer, before it opens attempts other than by a claim. `got_answer` must follow the commit."""
        self._unanswered |= {move.job.id: move.job.token + 1 for move in moves}
        while len(self._unanswered) > _MOST_UNANSWERED:
            del self._unanswered[next(iter(self._unanswered))]

    def got_answer(self, moves: Sequence[Move]) -> None:
        for move in moves:
            self._unanswered.pop(move.job.id, None)

    def compare(self, session: Session) -> None:
        """For the claimer: revoke the attempts that are no longer ours, and deal with jobs that we never heard of.

        Nothing is claimed meanwhile. So a job that is ours in the database, and was not here, is not on its way in.
        """
        active, name = self._attempts.active(), self._lease.name
        ours = dict(session.all("worker_jobs", name=name))
        gone = [
            each for each in active if each.open and (ours.get(each.job.id), name) != (each.job.token, each.job.worker)
        ]
        unknown = [] if self._attempts.draining else ours.keys() - {each.job.id for each in active}
        if not gone and not unknown:
            return
        rows = jobs.read_confirmed(session, [*(each.job.id for each in gone), *unknown], name)
        ended = [each for each in gone if not ((row := rows.get(each.job.id)) and is_same_claim(row, each.job))]
        revoked = {each.job.id for each in ended if self._attempts.revoke(each)}
        found = [rows[id] for id in unknown if id in rows and rows[id].worker == name]
        doubtful = {job.id: job for job in found if not self._is_safe_to_run(job)}
        self._start([job for job in found if job.id not in doubtful])
        self._refusals.write(session, list(doubtful), lambda ids: self._give_up(session, [doubtful[id] for id in ids]))
        # A job that is ours under a newer token did not count as unknown while its old attempt was still active.
        if revoked & ours.keys():
            self.compare(session)

    def _is_safe_to_run(self, job: Row) -> bool:
        """Usually such a job comes from a claim whose reply was lost, and none of its code has run.

        But it may also have run, and its result have been lost in a failover. A once step is not run on that guess.
        """
        sent_by_us = self._unanswered.pop(job.id, None) == job.token
        return sent_by_us or not (job.started_at and job.once and not job.doubt)

    def _give_up(self, session: Session, lost: list[Row]) -> None:
        why = Result("lost", "the database has this attempt open, but its worker has no record of it")
        graphs = Graphs(session)
        moves = {job.id: (job, graphs.divert(outcomes.abandon(job, why))) for job in lost}
        for id, row in jobs.move(session, [move for _, move in moves.values()]).items():
            self._on_move(*moves[id], row)


def is_same_claim(row: Row, held: Row) -> bool:
    """After a restore, another worker's claim can have the same token."""
    return row.token == held.token and row.worker == held.worker


def _came_of(row: Row, sent: Row, move: Move) -> bool:
    """Whether the row is as our move left it. A cancel or a rescue would have left no worker, and another error."""
    paused = (move.job.status, row.status) == ("running", "queued")
    as_asked = row.worker is None and (row.status == move.job.status or paused) and row.error == move.job.error
    return row.token == sent.token + 1 and (row.worker == sent.worker or as_asked)
