"""One bounded queue that feeds worker processes."""

from workerpool.pool.pool import Pool
from workerpool.pool.prepared import Prepared
from workerpool.pool.request import Request, State

__all__ = ["Pool", "Prepared", "Request", "State"]
