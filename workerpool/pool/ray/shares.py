"""What a worker reserves on a node, and what that means for its share of the device. Ray does the placing."""

from collections.abc import Mapping

import msgspec

from workerpool.messages import Start

Resources = Mapping[str, float]

FINEST_SHARE = 0.0001  # Of a resource that Ray counts.


def demand(start: Start, cluster: Resources) -> dict[str, float]:
    settings = start.settings
    wanted: dict[str, float] = {"CPU": settings.ray_cpus}
    if start.device == "cuda" or (start.device == "auto" and cluster.get("GPU")):
        wanted["GPU"] = max(settings.memory_fraction or 1, FINEST_SHARE)
    if settings.ray_roles:
        wanted[start.role] = 1
    return wanted


def settle(start: Start, wanted: Resources, node: Resources) -> Start:
    """The sharers are all the workers that Ray may put on the device, since they can arrive at any time."""
    if "GPU" in wanted:
        # Ray shows an actor only the GPU that it was given.
        device, capacity = "cuda:0", int(1 / wanted["GPU"])
    else:
        device, capacity = "cpu" if start.device == "auto" else start.device, int(node["CPU"] // wanted["CPU"])
    # A node that offers roles is laid out for workers, and those of other fronts will fill it.
    sharers = capacity if start.settings.ray_roles else min(capacity, start.sharers)
    return msgspec.structs.replace(start, device=device, sharers=sharers)
