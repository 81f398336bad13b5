"""One bounded queue that feeds worker processes."""

from workerpool.pool.health import Health
from workerpool.pool.jobs import Ending
from workerpool.pool.listeners import Listener
from workerpool.pool.pool import Pool
from workerpool.pool.prepared import Prepared
from workerpool.pool.recording import Caption
from workerpool.pool.request import Request, State, new_request_id

__all__ = ["Caption", "Ending", "Health", "Listener", "Pool", "Prepared", "Request", "State", "new_request_id"]
