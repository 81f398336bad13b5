"""Home Assistant's Wyoming protocol, on a TCP port of its own. It needs the `wyoming` package."""

from workerpool.wyoming.server import Wyoming

__all__ = ["Wyoming"]
