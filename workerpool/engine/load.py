"""From settings to a warm engine."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from filelock import FileLock

from workerpool.engine import budget, compilation, graphs
from workerpool.engine.costs import Cost, Costs
from workerpool.engine.generations import SPARE_FRAMES, Room
from workerpool.engine.host import keep_freed_memory
from workerpool.engine.loop import Report
from workerpool.engine.prefixes import PrefixCache
from workerpool.engine.scheduler import Scheduler
from workerpool.engine.step import Row, Step
from workerpool.engine.vibevoice import VibeVoiceEngine
from workerpool.errors import SetupError
from workerpool.messages import Mode, Ready, Start
from workerpool.model.attention import Span
from workerpool.model.source import open_model
from workerpool.model.tokenizer import Control
from workerpool.model.vibevoice import VibeVoice
from workerpool.model.weights import Weights
from workerpool.settings import Settings, cache_folder
from workerpool.units import FRAME_SAMPLES

TRIAL_TOKENS, TRIAL_FRAMES = 48, 4


def load_vibevoice(start: Start, report: Report) -> VibeVoiceEngine:
    settings = start.settings
    torch.set_grad_enabled(False)
    compilation.use_disk_cache()
    device = budget.choose_device(start.device)
    checkpoint, tokenizer = open_model(settings.model, lambda fraction: report("downloading", fraction))
    placement = budget.choose_placement(start, device, checkpoint)
    memory = budget.plan_memory(start, placement, checkpoint)
    try:
        report("loading weights")
        with _one_at_a_time(placement.shared_folder):
            weights = Weights(checkpoint, placement, lambda fraction: report("loading weights", fraction))
            model = VibeVoice(weights, tokenizer.control_ids)
        step = Step(model, memory.slots, memory.places)
        keep_freed_memory()
        trial = Trial(step, settings)
        report("warming up" if settings.no_compile else "compiling")
        mode = "eager" if settings.no_compile else _accelerate(trial)
        report("warming up")
        scheduler = Scheduler(settings.batch_per_worker, memory.places, trial.costs())
    except torch.OutOfMemoryError:
        raise SetupError(
            f"{device} ran out of memory. Stop what else is using it, or lower --memory_per_worker, "
            "--workers or --batch_per_worker"
        ) from None
    room = Room(model.config.language.context, scheduler.common_places)
    ready = Ready(os.getpid(), str(device), mode, max_turn_frames=room.frames(0, turns=1) - SPARE_FRAMES)
    prefixes = PrefixCache(model, tokenizer.control_ids[Control.FRAME], memory.prefix_places)
    return VibeVoiceEngine(ready, step, scheduler, prefixes, tokenizer, room, prefill_only=start.role == "prefill")


class Trial:
    """Steps on made-up inputs: to compile, to compare fast paths with plain ones, and to time the machine."""

    def __init__(self, step: Step, settings: Settings) -> None:
        self.step, self.batch, self._steps = step, settings.batch_per_worker, settings.ddpm_steps
        self._random = torch.Generator().manual_seed(0)

    def read(self, tokens: int) -> None:
        language = self.step.model.language
        language.prefill(language.embed(range(tokens)), [Span(0, 0, tokens)], self.step.kv)
        self.step.wait()

    def rows(self, size: int) -> list[Row]:
        """Rows over the KV that `read` wrote: one long sequence, then pairs of places of their own."""
        rows = []
        past = int(torch.randint(1, TRIAL_TOKENS, (), generator=self._random))
        for slot in range(size):
            self.step.begin(slot)
            place = min(TRIAL_TOKENS + 2 * slot, self.step.scratch_place - 1)
            noise = torch.randn(self.step.model.config.acoustic.latent, generator=self._random)
            rows.append(Row(slot, Span(place, 0) if slot else Span(0, past), Span(place + 1, 0), 1.3, 2, noise))
        return rows

    def warm_up(self) -> None:
        """The first shape guides the compiler's choices. The others need no second graph, and one comes twice."""
        self.step.kv[:, :, :TRIAL_TOKENS] = 0
        for size in (min(8, self.batch), 1, 1):
            self.step.run(self.rows(size))
        for tokens in (1, TRIAL_TOKENS):
            self.read(tokens)

    def costs(self) -> Costs:
        def speak(size: int) -> None:
            self.step.run([row._replace(steps=self._steps) for row in self.rows(size)])

        def encode(frames: int) -> None:
            model = self.step.model
            model.listen(torch.zeros(frames * FRAME_SAMPLES, device=model.device), None)
            self.step.wait()

        reading = _measure(self.read, TRIAL_TOKENS)
        return Costs(_measure(speak, self.batch), reading, _measure(encode, TRIAL_FRAMES))


def _accelerate(trial: Trial) -> Mode:
    step = trial.step
    with _one_at_a_time(cache_folder() / "inductor"):  # The first compiles; the others find it on disk.
        compiled = compilation.compile_model(step.model, trial.warm_up)
    if step.model.device.type == "cuda" and graphs.capture_step(step, trial.batch, trial.rows, graphs.cuda_capture()):
        return "cuda_graph"
    return "compiled" if compiled else "eager"


def _measure(run: Callable[[int], None], most: int) -> Cost:
    def seconds(size: int) -> float:
        """The best of a few runs, unless they are slow."""
        times: list[float] = []
        while len(times) < 4 and sum(times) < 1:
            began = time.perf_counter()
            run(size)
            times.append(time.perf_counter() - began)
        return min(times)

    full, one = seconds(most), seconds(1)
    each = max((full - one) / max(most - 1, 1), one / most / 10)
    return Cost(max(one - each, one / 10), each)


@contextlib.contextmanager
def _one_at_a_time(folder: Path | None) -> Iterator[None]:
    try:
        with FileLock(folder / "lock") if folder else contextlib.nullcontext():
            yield
    except OSError as error:
        raise SetupError(f"{error}. Free some space in {cache_folder()}, or set XDG_CACHE_HOME") from None
