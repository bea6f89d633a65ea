"""Runs a real worker in a thread of the test's process."""

import threading
from contextlib import contextmanager

from support.waiting import until
from worker import Worker

ATTEMPTS = ("succeeded", "failed", "lost", "interrupted")


@contextmanager
def working(url, *flows, **settings):
    worker = Worker(flows, database_url=url, **{"grace": 5, **settings})
    crashes = []

    def run():
        try:
            worker.run()
        except BaseException as error:
            crashes.append(error)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    try:
        yield worker
    finally:
        worker.stop()
        thread.join(30)
        if crashes:
            raise crashes[0]
    assert not thread.is_alive()


def drain(url, *flows, **settings):
    """Run until nothing is left to do."""
    Worker(flows, database_url=url, **settings).run(until_idle=True)


def reaches(client, job, status, step=None):
    def there():
        found = client.get(job)
        return found.status == status and step in (None, found.step_id) and found

    try:
        return until(there)
    except BaseException as error:
        error.add_note(f"wanted {status} at {step}, but: {client.get(job)}\n{kinds(client, job)}")
        raise


def kinds(client, job):
    return [event.kind for event in client.events(job)]


def attempts(client, job):
    return [(event.step_id, event.attempt, event.kind) for event in client.events(job) if event.kind in ATTEMPTS]
