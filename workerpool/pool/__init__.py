"""One bounded queue that feeds worker processes."""

from workerpool.pool.listeners import Listener
from workerpool.pool.pool import Pool
from workerpool.pool.prepared import Prepared
from workerpool.pool.request import Request, State

__all__ = ["Listener", "Pool", "Prepared", "Request", "State"]
