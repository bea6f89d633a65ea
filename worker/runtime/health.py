"""Whether a worker is alive and ready."""

from typing import NamedTuple

from worker.runtime.parts import Parts


class Health(NamedTuple):
    """Why it should be restarted, and why it can take no job. None where all is well."""

    broken: str | None = None
    unready: str | None = None


STARTING = Health(unready="starting")


def health_of(parts: Parts) -> Health:
    """Asks the database nothing, so it answers at once whatever the database does."""
    if parts.services.failure:
        why = f"stopping after a fault of its own: {type(parts.services.failure).__name__}"
        return Health(why, why)
    if parts.hand.draining:
        return Health(unready="draining")
    if not parts.services.started:
        return STARTING
    # Without its listener a worker polls, and loses only latency.
    if troubles := [text for service, text in parts.services.troubles.copy().items() if service != "listener"]:
        return Health(unready=troubles[0])
    if not parts.lease.covers(parts.lease.name):
        return Health(unready="its lease has run out: the database has not answered")
    return Health()
