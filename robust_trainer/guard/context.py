"""What the parts of the guard share: for one call of the trainer, and from one call to the next."""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Literal

from ..checks.base import Check, Run
from ..checks.runner import Runner
from ..checks.surveyor import Surveyor
from ..config import GuardConfig
from ..data.search import RowSearch
from ..incidents import Incident, check_skipped
from ..runtime.ranks import Ranks
from ..upstream.engines import engine_of
from ..upstream.kinds import Trainer
from ..upstream.transformers import training_loop
from ..upstream.transformers.saving import RotationSwitch
from ..upstream.transformers.trackers import has_tracker_callback
from ..upstream.trl.chat import TemplatedDataset
from ..upstream.trl.preparing import Preparation
from ..weights.save_observer import SaveObserver
from ..weights.scan import Baseline
from .journal import History, Journal

Phase = Literal[
    "set-up",
    "training loop",
    "data loading",
    "forward pass",
    "backward pass",
    "generation",
    "reward functions",
    "update",
    "callbacks",
    "logging",
    "evaluation",
    "save",
    "loading of a checkpoint",
]
_WHOLE_PHASES: tuple[Phase, ...] = ("evaluation", "save", "loading of a checkpoint")  # all within them counts as them


@dataclass
class Memory:
    """What the guard keeps on a trainer. Nothing here refers to it, so `del trainer` frees its memory at once."""

    checks: list[Check] = field(default_factory=list)
    preparations: list[Preparation] = field(default_factory=list)
    given: TemplatedDataset = field(default_factory=TemplatedDataset)
    surveyor: Surveyor = field(default_factory=Surveyor)
    baseline: Baseline | None = None
    batches_tracked: dict[str, int] = field(default_factory=dict)
    save_observer: SaveObserver | None = None  # only while a save is under way
    history: History = field(default_factory=History)
    last_good: Path | None = None
    rotation: RotationSwitch = field(default_factory=RotationSwitch)
    too_large: dict[str, float] = field(default_factory=dict)  # the smallest size for which memory ran out, by mode

    def begin_run(self) -> None:
        self.history, self.baseline, self.last_good = History(), None, None
        self.too_large.clear()

    def release(self) -> None:
        """Lets go of the unprepared rows, which stock would have freed."""
        self.given.dataset = self.given.prepared = None
        for each in self.preparations:
            each.release()

    def __reduce__(self) -> tuple[Any, ...]:
        # The oldest trl hashes the whole trainer into the datasets fingerprint, so nothing that varies may show.
        return Memory, (self.checks,)


@dataclass(slots=True)
class Progress:
    """Where the run is, for the thread that watches it and for the words about its end.

    Attributes:
        phase: What the training thread is doing; after an exception, what it was doing.
        loops: How often upstream has entered its loop.
        first_step: The step that the loop has started from.
        batches: How many have been begun, in training and in evaluations.
        batch: The one that is under way.
        unsplit: Why it was not run in pieces when memory ran out.
        slow_until: Until a step after this one has ended, the run may take long: it starts, or waits for a save.
        is_over: The last step has been taken.
    """

    phase: Phase = "set-up"
    loops: int = 0
    first_step: int = 0
    batches: int = 0
    batch: Any = None
    unsplit: str = ""
    slow_until: float = math.inf
    is_over: bool = False

    def begin_loop(self) -> None:
        self.phase = "training loop"
        self.loops += 1
        self.batch = None
        self.unsplit = ""
        self.slow_until = math.inf
        self.is_over = False

    @contextmanager
    def doing(self, phase: Phase) -> Iterator[None]:
        """Sets the phase for a block. An exception leaves it set, so that whoever catches it can read it."""
        outer = self.phase
        if outer not in _WHOLE_PHASES:
            self.phase = phase
        yield
        self.phase = outer


class Context:
    """The trainer, its settings, its ranks, its journal and its checks.

    The core records what all ranks have decided together in `journal`. What one rank may find alone goes to `checks`.
    """

    def __init__(self, trainer: Trainer, config: GuardConfig, incidents: list[Incident], memory: Memory) -> None:
        args = trainer.args
        self.trainer, self.config, self.memory = trainer, config, memory
        self.ranks = Ranks(args.device, args.world_size > 1)
        self.engine, self.progress = engine_of(trainer), Progress()
        self.output_dir = Path(str(args.output_dir))
        tell = partial(training_loop.announce_incident, trainer)

        self.journal = Journal(
            incidents=incidents,
            config=config,
            output_dir=self.output_dir,
            is_main=args.process_index == 0,
            history=memory.history,
            listener=tell,
            has_tracker_callback=partial(has_tracker_callback, trainer),
        )
        self.rows = RowSearch(trainer, memory.preparations)
        self.checks = self.runner(self.ranks, self.journal.record_all)

    def runner(self, ranks: Ranks, record: Callable[[Iterable[Incident]], None], is_preview: bool = False) -> Runner:
        run = Run(
            self.trainer,
            self.config,
            self.ranks.rank,
            self.ranks.world,
            self.engine,
            self.memory.preparations,
            self.memory.given,
            is_preview,
            warned_of=self.memory.history.warnings,
        )
        return Runner(run, ranks, record, self.memory.checks, self.memory.surveyor)

    @contextmanager
    def observing_save(self, folder: Any, is_checkpoint: bool = False) -> Iterator[SaveObserver]:
        """Has the models that are saved in the block watched by a new observer."""
        memory, outer = self.memory, self.memory.save_observer
        memory.save_observer = SaveObserver(self.trainer, memory.batches_tracked, folder, is_checkpoint)
        try:
            yield memory.save_observer
        finally:
            memory.save_observer = outer

    @property
    def steps_done(self) -> int:
        """The number of the last step that ended."""
        return self.trainer.state.global_step

    def unknown_codes(self, known: set[str]) -> str | None:
        """What is wrong with a severity whose code no check has."""
        if not (unknown := sorted(self.config.severity.keys() - known)):
            return None
        return f"GuardConfig.severity names {unknown}, but must be keyed by these codes: {', '.join(sorted(known))}."

    def why_no_rescue(self) -> str:
        """Why this run's last finished step is never saved on a signal or an exception; empty if it is."""
        if not self.config.rescue:
            return "rescue is off"
        return 'save_strategy is "no"' if self.trainer.args.save_strategy == "no" else ""

    def allows(self, feature: str) -> bool:
        """Whether the engine has this feature. If not, the run says so, once."""
        if feature not in self.engine.features:
            self.journal.record(check_skipped(feature, f"it is not available under {self.engine.name}"))
        return feature in self.engine.features
