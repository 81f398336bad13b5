"""What `/health` says of the pool and its workers."""

from typing import Literal

import msgspec

from workerpool.messages import Loading, Mode, Role
from workerpool.pool.request import State
from workerpool.pool.worker import Worker
from workerpool.version import __version__

Status = Literal["loading", "ok", "draining", "stopped"]


class WorkerState(msgspec.Struct):
    id: int
    pid: int | None
    role: Role
    device: str
    mode: Mode | None
    kernels: tuple[str, ...]
    batch: int | None
    state: Literal["starting", "ready", "stopped"]
    active: int
    processed: int
    restarts: int
    loading: str | None
    loading_fraction: float | None


class Health(msgspec.Struct):
    status: Status
    workers: int
    total_processed: int
    queue_size: int
    active: int
    worker_states: list[WorkerState]
    version: str = __version__


def state_of(worker: Worker) -> WorkerState:
    info, loading = worker.info, worker.loading or Loading("")
    return WorkerState(
        id=worker.id,
        pid=info.pid if info and worker.state == "ready" else None,
        role=worker.start.role,
        device=info.device if info else worker.start.device,
        mode=info.mode if info else None,
        kernels=info.kernels if info else (),
        batch=worker.batch or None,
        state=worker.state,
        active=sum(request.state is State.RUNNING for request in worker.requests),
        processed=worker.processed,
        restarts=worker.restarts,
        loading=loading.stage or None,
        loading_fraction=loading.fraction,
    )
