"""What the parts of the guard share: for one call of the trainer, and from one call to the next."""

import math
from collections.abc import Iterator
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
from ..incidents import Incident
from ..messages.check_skipped import check_skipped
from ..runtime.job import FirstResults
from ..runtime.randomness import RandomState, was_seeded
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
from .journal import IncidentHistory, Journal
from .news import News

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
class Job:
    """What tells this run's job from another.

    Attributes:
        parts: A digest of each thing that decides its weights.
        doubt: Why there are none.
        random: The generators as `train()` found them.
        first_results: `None` before the first step, and after a resume that has not compared them.
    """

    parts: dict[str, str] = field(default_factory=dict)
    doubt: str = ""
    random: RandomState | None = None
    first_results: FirstResults | None = None


@dataclass
class Memory:
    """What the guard keeps on a trainer. Nothing here refers to it, so `del trainer` frees its memory at once.

    Attributes:
        checks: Those that the user has added.
        preparations: What became of each dataset while the trainer was built.
        given: The conversations to which TRL has applied the chat template.
        surveyor: Makes the passes over whole datasets, and remembers their verdicts.
        baseline: The non-finite values that the weights hold by design.
        batches_tracked: How many batches each BatchNorm layer had seen when the run began.
        save_observer: That of the save which is under way, if one is.
        history: What the latest run has recorded.
        last_good: Its last good checkpoint.
        rotation: Keeps upstream's save from deleting checkpoints.
        too_large: The smallest size of a batch for which memory ran out, in training and in evaluation.
        withholds_count: A mend has told the trainer that its model takes no `num_items_in_batch`.
        was_seeded: The script had set a seed before it built the trainer.
        job: That of the latest run.
        news: What the latest run tells its trackers.
    """

    checks: list[Check] = field(default_factory=list)
    preparations: list[Preparation] = field(default_factory=list)
    given: TemplatedDataset = field(default_factory=TemplatedDataset)
    surveyor: Surveyor = field(default_factory=Surveyor)
    baseline: Baseline | None = None
    batches_tracked: dict[str, int] = field(default_factory=dict)
    save_observer: SaveObserver | None = None
    history: IncidentHistory = field(default_factory=IncidentHistory)
    last_good: Path | None = None
    rotation: RotationSwitch = field(default_factory=RotationSwitch)
    too_large: dict[str, float] = field(default_factory=dict)
    withholds_count: bool = False
    was_seeded: bool = field(default_factory=was_seeded)
    job: Job = field(default_factory=Job)
    news: News = field(default_factory=News)

    def begin_run(self) -> None:
        """Forgets the last run."""
        self.history = IncidentHistory()
        self.job = Job()
        self.news = News()
        self.baseline = None
        self.last_good = None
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
        unfetched_rows: The rows of the training set that the loader was reading or collating when it raised.
        slow_until: Until a step after this one has ended, the run may take long: it starts, or waits for a save.
        is_over: The last step has been taken.
    """

    phase: Phase = "set-up"
    loops: int = 0
    first_step: int = 0
    batches: int = 0
    batch: Any = None
    unsplit: str = ""
    unfetched_rows: list[int] | None = None
    slow_until: float = math.inf
    is_over: bool = False

    def begin_loop(self) -> None:
        """Starts over, as upstream does each time that it enters its loop."""
        self.phase = "training loop"
        self.loops += 1
        self.batch = None
        self.unsplit = ""
        self.unfetched_rows = None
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
    """The trainer, its settings, its ranks, its journal and its checks."""

    def __init__(self, trainer: Trainer, config: GuardConfig, incidents: list[Incident], memory: Memory) -> None:
        args = trainer.args
        self.trainer = trainer
        self.config = config
        self.memory = memory
        self.ranks = Ranks(args.device, args.world_size > 1)
        self.engine = engine_of(trainer)
        self.progress = Progress()
        self.output_dir = Path(str(args.output_dir))
        self.journal = Journal(
            incidents=incidents,
            config=config,
            output_dir=self.output_dir,
            is_main=args.process_index == 0,
            ranks=self.ranks,
            history=memory.history,
            listener=partial(training_loop.announce_incident, trainer),
            relay=partial(memory.news.tell_incident, trainer),
            has_tracker_callback=partial(has_tracker_callback, trainer),
        )
        self.rows = RowSearch(trainer, memory.preparations)
        self.checks = self.runner(self.journal)

    def runner(self, journal: Journal, *, is_preview: bool = False, is_rehearsal: bool = False) -> Runner:
        """A runner of the checks, whose findings go to `journal`."""
        run = Run(
            trainer=self.trainer,
            config=self.config,
            rank=self.ranks.rank,
            world_size=self.ranks.world,
            engine=self.engine,
            preparations=self.memory.preparations,
            given=self.memory.given,
            is_preview=is_preview,
            is_rehearsal=is_rehearsal,
            warned_of=self.memory.history.warnings,
            run_id=lambda: journal.history.run,
            is_tracked=journal.is_tracked,
        )
        return Runner(run, journal, self.memory.checks, self.memory.surveyor)

    @contextmanager
    def optional(self, title: str) -> Iterator[None]:
        """Runs a block that the run can do without: an exception in it becomes `check_skipped`."""
        try:
            yield
        except Exception as error:
            self.journal.record(check_skipped(title, error).at_step(self.steps_done), local=True)

    @contextmanager
    def observing_save(self, folder: Any, is_checkpoint: bool = False) -> Iterator[SaveObserver]:
        """Has the models that are saved in the block watched by a new observer."""
        memory = self.memory
        outer = memory.save_observer
        memory.save_observer = SaveObserver(
            self.trainer, memory.batches_tracked, folder, is_checkpoint, self.config.mend
        )
        try:
            yield memory.save_observer
        finally:
            memory.save_observer = outer

    @property
    def steps_done(self) -> int:
        """The number of the last step that ended."""
        return self.trainer.state.global_step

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
