"""The public interface of checks: `Check`, whose hooks observe a run, and the records that those hooks get."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeVar, cast

from ..config import GuardConfig
from ..curves.log import Log, log_of
from ..curves.rollouts import Rollout
from ..incidents import KNOWN_CODES, SEVERITIES, Code, Incident, Severity
from ..upstream import engines
from ..upstream.kinds import Trainer, tokenizer_of

if TYPE_CHECKING:
    from torch import Tensor, nn
    from transformers import PreTrainedTokenizerBase, TrainingArguments

    from ..upstream.engines import Engine
    from ..upstream.transformers.seams import Seams
    from ..upstream.trl.chat import TemplatedDataset
    from ..upstream.trl.preparing import Preparation
    from ..weights.proof import Proof
    from .surveys import Survey

_T = TypeVar("_T")
Outcome = Literal["applied", "healed", "skipped", "overflow"]


@dataclass(frozen=True, slots=True)
class Step:
    """One optimizer step, the same on every rank.

    Attributes:
        step: Its number in `log_history`.
        loss: The mean over its micro-batches and the ranks; `None` if one of them was not finite.
        grad_norm: The gradient norm before clipping; `None` if the gradients were not finite.
        outcome: `"applied"`, `"healed"` by a replay and then applied, `"skipped"`, or an fp16 scaler's `"overflow"`.
    """

    step: int
    loss: float | None
    grad_norm: float | None
    outcome: Outcome


class Resumed(NamedTuple):
    """The checkpoint that a run started from, and the base learning rate before and after it was loaded."""

    checkpoint: Path
    rate_asked: float | None
    rate_loaded: float | None


class Part(NamedTuple):
    """This rank's part of some evidence, which a hook yields where no rank can judge alone.

    When the ranks meet, `conclude` gets the `value` of each one that has a part with this `key`, and gives findings.
    """

    key: str
    value: Any
    conclude: Callable[[list[Any]], Iterable[Incident]]


@dataclass(frozen=True)
class Run:
    """A view of the run, for reading. Each check has its own.

    Attributes:
        trainer: The guarded trainer.
        config: The guard's settings.
        rank: The number of this process.
        world_size: The number of processes.
        engine: What distributes the training, and what the guard can do under it.
        preparations: What TRL did to each dataset when the trainer was built.
        given: The training set as TRL got it. Read it through `templated`.
        is_preview: The hook is called by `check()`, and no training follows.
        is_rehearsal: That call is `check(rehearse=True)`, in which a check may run the user's code an extra time.
        resumed: The checkpoint that the run started from, if any.
        codes: The codes of the check that has this view, with their default severities.
        cache: The results of `once`.
        warned_of: The codes of the run's warnings so far.
        found_at_end: What the checks before this one have yielded in `on_final_model`, which is not recorded yet.
        run_id: Gives the run's id, which a resumed run keeps.
        is_tracked: Tells whether a tracker is on, or has been in this run.
    """

    trainer: Trainer
    config: GuardConfig
    rank: int
    world_size: int
    engine: Engine
    preparations: Sequence[Preparation]
    given: TemplatedDataset
    is_preview: bool = False
    is_rehearsal: bool = False
    resumed: Resumed | None = None
    codes: Mapping[str, Severity] = field(default_factory=dict)
    cache: dict[object, Any] = field(default_factory=dict)
    warned_of: Collection[str] = ()
    found_at_end: list[Incident] = field(default_factory=list)
    run_id: Callable[[], str] = lambda: ""
    is_tracked: Callable[[], bool] = lambda: False

    @property
    def model(self) -> nn.Module:
        """The trainer's model, with its adapters."""
        return self.trainer.model

    @property
    def tokenizer(self) -> PreTrainedTokenizerBase | None:
        """The trainer's tokenizer, or that of its processor."""
        return tokenizer_of(self.trainer)

    @property
    def args(self) -> TrainingArguments:
        """The training arguments."""
        return self.trainer.args

    @property
    def templated(self) -> Any:
        """Until training begins, the dataset to whose conversations TRL applies the chat template; else `None`."""
        return self.given.dataset if self.trainer.train_dataset is self.given.prepared else None

    @property
    def steps_done(self) -> int:
        """The number of the last step that ended."""
        return self.trainer.state.global_step

    @property
    def mends(self) -> bool:
        """Whether the mends are on, and the loop is one to which they can be attached."""
        return self.config.mend and engines.has_guarded_loop(self.trainer)

    def log(self) -> Log:
        """The metrics that have been logged. This reads all of `log_history`."""
        return log_of(self.trainer.state)

    def once(self, read: Callable[[Trainer], _T]) -> _T:
        """What `read` makes of the trainer, shared by the checks that ask in one hook before training."""
        if read not in self.cache:
            self.cache[read] = read(self.trainer)
        return cast("_T", self.cache[read])

    def wants(self, *codes: Code) -> bool:
        """Whether any of these built-in codes is reported, for a check that can save a part of its work if not."""
        return any(map(self.config.wants, codes))

    def finding(self, code: str, message: str, /, **details: Any) -> Incident:
        """A finding for a hook to yield, with one of the check's `codes`. `details` is the evidence."""
        if code not in self.codes:
            raise ValueError(f"{code!r} is not among its codes, {list(self.codes)}")
        return Incident(code=code, severity=self.codes[code], step=0, message=str(message), details=details)

    def finding_from(self, verdict: Incident) -> Incident:
        """`finding`, for the verdict of a rule that the check shares with `report`, the core or another check.

        The severity that the rule chose stays. A `check_skipped` is no finding of the check's, and passes as it is.
        """
        if verdict.is_a("check_skipped"):
            return verdict
        return self.finding(verdict.code, verdict.message, **verdict.details).with_severity(verdict.severity)


Findings = Iterable["Incident | Part | Survey"] | None


class Check:
    """Observes a run, and yields findings. Override the hooks that you need; they run on each rank that has it.

    A check needs no collective and no `try`: its findings reach all ranks, and if it raises, the run warns of it.

    Attributes:
        codes: The codes that it yields, with their default severities.
        name: What `check_skipped` and checkpoints call it. The default is the name of its class.
        follows_steps: While it is false, the hooks from `on_batch` to `on_step` are passed over, and cost no call.
    """

    codes: Mapping[str, Any] = {}
    name: str = ""
    follows_steps: bool = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if isinstance(cls.codes, Mapping):  # otherwise `validate` refuses the check
            KNOWN_CODES.update(cls.codes)

    def before_wrapping(self, run: Run) -> Findings:
        """Upstream has not yet made the optimizer, wrapped the model or called a callback. `check()` calls this too."""

    def on_start(self, run: Run, seams: Seams) -> Findings:
        """A training loop begins, and has read no data yet. Wrappers that are put in `seams` go when it ends."""

    def before_training(self, run: Run) -> Findings:
        """The model is as the first step will find it. `check()` calls this too."""

    def on_preview(self, run: Run) -> Findings:
        """Only `check()` calls this, for what training would learn from its first batches."""

    def on_batch(self, run: Run, batch: Any) -> Findings:
        """A micro-batch is about to be trained on."""

    def on_rollout(self, run: Run, rollout: Rollout) -> Findings:
        """GRPO or RLOO has scored new completions."""

    def on_loss(self, run: Run, loss: Tensor, num_items: Any) -> Findings:
        """A micro-batch's loss is about to be differentiated. Reading its value makes the host wait for the device."""

    def on_gradients(self, run: Run) -> Findings:
        """A step's gradients are finite and not all zero. They are clipped, and no callback has seen them."""

    def on_step(self, run: Run, step: Step) -> Findings:
        """An optimizer step has ended, and is not yet logged."""

    def on_log(self, run: Run, logs: Mapping[str, Any]) -> Findings:
        """Metrics of training or of an evaluation were logged."""

    def on_predictions(self, run: Run, predictions: Any, labels: Any) -> Findings:
        """An evaluation has gathered these from all ranks, as `compute_metrics` gets them. Do not change them."""

    def on_evaluate(self, run: Run, metrics: Mapping[str, Any]) -> Findings:
        """`evaluate` is about to return these, in a run or outside one."""

    def on_save(self, run: Run, folder: Path) -> Findings:
        """A checkpoint was saved."""

    def on_model_saved(self, run: Run, proof: Proof) -> Findings:
        """A saved model, in a checkpoint or from `save_model`, has been read back on the rank that wrote it."""

    def on_end(self, run: Run) -> Findings:
        """The last step has been taken."""

    def on_final_model(self, run: Run) -> Findings:
        """The model has the weights that `train()` leaves in it: the best checkpoint's, if the run loads that."""

    def state_dict(self) -> Any:
        """What checkpoints keep for this check, in the types of JSON."""

    def load_state_dict(self, state: Any) -> None:
        """Takes back a `state_dict`, on a resume or a rollback."""


def validate(check: Check) -> None:
    """Raises unless `add_check` can take this, and makes its codes known to `GuardConfig`."""
    if not isinstance(check, Check):
        raise TypeError(f"add_check takes an instance of a subclass of Check, such as MyCheck(), not {check!r}.")
    if not isinstance(check.codes, Mapping) or any(level not in SEVERITIES for level in check.codes.values()):
        raise ValueError(
            f"{type(check).__name__}.codes is {check.codes!r}, but must map each code to one of {SEVERITIES}."
        )
    KNOWN_CODES.update(check.codes)
