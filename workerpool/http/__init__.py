"""The HTTP front: one file a protocol, over the one request path in `front`."""

from workerpool.http.app import serving
from workerpool.http.drain import WorkCut
from workerpool.http.settings import HttpSettings

__all__ = ["HttpSettings", "WorkCut", "serving"]
