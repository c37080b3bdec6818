"""The server's log, which has one line for each request."""

import logging
import time

from knnsql.service.calls import Call
from knnsql.service.status import StatusError

log = logging.getLogger("knnsql.service")

_OUTCOMES = {
    "CANCELLED": "cancelled",
    "DEADLINE_EXCEEDED": "timeout",
    "PERMISSION_DENIED": "refused",
    "UNAVAILABLE": "stopped",
}


def log_call(call: Call, what: str, failure: StatusError | None) -> None:
    outcome = _OUTCOMES.get(failure.code, "failed") if failure else "ok"
    text = " ".join(what.replace(call.config.token, "[token]")[:1000].split())[:300]
    stamp, seconds = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), time.monotonic() - call.began
    log.info("%s %s %s rows=%d seconds=%.3f %s", stamp, call.peer, outcome, call.rows, seconds, text)
