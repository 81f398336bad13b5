"""One bounded queue that feeds worker processes."""

from workerpool.pool.order import Order
from workerpool.pool.pool import Pool
from workerpool.pool.request import Request, State

__all__ = ["Order", "Pool", "Request", "State"]
