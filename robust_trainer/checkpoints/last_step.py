"""What a rescue must know of the last finished step, since it may come in the middle of the next one.

By then the generators and counters have moved on, a script may have swapped the weights, and the evaluation or the save
that was due may not have happened. A rescue rewinds the first, refuses for the second, and notes the third, so that the
resumed run can make up for it.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..guard.context import Context
from ..runtime.randomness import RandomState, undisturbed
from ..step.recorder import Recorder
from ..upstream import user_code
from ..upstream.transformers import saving, training_loop
from ..upstream.transformers.seams import Seam, Seams
from ..weights.sample import WeightSample

# What may be pending at a step, as the state file names it.
EVALUATION = "evaluation"
SAVE = "save"
EPOCH_END = "epoch_end"

_SAMPLE = "The sample of the weights for a rescue"


@dataclass(frozen=True)
class _Position:
    """What moves on while the weights stay."""

    random: RandomState
    tokens_seen: int
    flops: Any
    log_entries: int


class LastStep:
    """Follows the loop from one update to the next. Each `note_` method is called at one place in it."""

    def __init__(self, context: Context, recorder: Recorder) -> None:
        self._context = context
        self._trainer = context.trainer
        self._recorder = recorder
        self._position: _Position | None = None
        self._weights: WeightSample | None = None
        self._is_settled = True  # its log, evaluation and save are over
        self._is_evaluated = False
        self._epoch_has_ended = True
        self._callbacks: list[int] | None = None
        self._has_own_code = False
        self._has_own_step = user_code.overrides(context.trainer, "training_step")

    def note_update(self) -> None:
        """The optimizer has stepped, and no callback has been told yet."""
        self._position = None
        self._is_settled = self._is_evaluated = self._epoch_has_ended = False
        self._sample_weights(complete=False)

    def note_epoch_end(self) -> None:
        """The callbacks have been told that the epoch is over. Its evaluation and its save come next."""
        self._is_settled = False
        self._epoch_has_ended = True

    def note_evaluation(self) -> None:
        """The evaluation that was due begins. It takes so long that all the weights can be measured."""
        self._is_evaluated = True
        self._position = self._current_position()
        if self.has_its_weights():
            self._sample_weights(complete=True)

    def note_settled(self) -> None:
        """The step has been logged, evaluated and saved, as far as these were due."""
        self._position = None
        self._is_settled = True
        self._is_evaluated = False
        self._sample_weights(complete=self._has_own_step)

    def note_next_step(self) -> RandomState:
        """The next step's batches are about to be fetched. Returns the state of the generators."""
        if self._position is not None:  # the last fetch found the data at its end
            return self._recorder.generators.state()
        self._position = self._current_position()
        return self._position.random

    def has_its_weights(self) -> bool:
        """Whether the model still holds the weights of this step."""
        return self._weights is None or self._weights.matches(self._trainer.model, self._context.engine.sharded)

    def pending(self) -> list[str]:
        """What the step is still owed."""
        control, pending = self._trainer.control, []
        if not self._is_settled and (control.should_evaluate or self._is_evaluated):
            pending.append(EVALUATION)
        if not self._is_settled and control.should_save:
            pending.append(SAVE)
        if not self._epoch_has_ended and training_loop.ends_epoch(self._trainer):
            pending.append(EPOCH_END)
        return pending

    def pending_after_save(self) -> list[str]:
        """What a checkpoint that upstream or the script has just saved lacks."""
        done = [SAVE, EVALUATION] if self._is_evaluated else [SAVE]
        return [each for each in self.pending() if each not in done]

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Sets the generators, the running buffers, the counters and the log back to this step, for the block."""
        trainer, position = self._trainer, self._position or self._current_position()
        later_entries = trainer.state.log_history[position.log_entries :]
        with undisturbed(self._context.ranks.device), self._recorder.rewound():
            position.random.restore()
            trainer.state.num_input_tokens_seen = position.tokens_seen
            trainer.current_flos = position.flops
            del trainer.state.log_history[position.log_entries :]
            try:
                yield
            finally:
                trainer.state.log_history.extend(later_entries)

    @contextmanager
    def running_pending_work(self, seams: Seams, checkpoint: Path) -> Iterator[None]:
        """Lets a block draw from a checkpoint's generators, and has the loop go on from where it leaves them."""
        generators = self._recorder.generators
        before = generators.state()
        saving.load_random_state(self._trainer, checkpoint)
        yield
        after = generators.state()
        before.restore()
        self.note_settled()

        def load_random_state(call: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
            call(*args, **kwargs)
            after.restore()

        seams.around(Seam.LOAD_RANDOM_STATE, load_random_state)

    def _current_position(self) -> _Position:
        trainer = self._trainer
        return _Position(
            random=self._recorder.generators.state(),
            tokens_seen=trainer.state.num_input_tokens_seen,
            flops=trainer.current_flos,
            log_entries=len(trainer.state.log_history),
        )

    def _sample_weights(self, complete: bool) -> None:
        self._weights = None
        if self._may_swap_weights():
            with self._context.optional(_SAMPLE):
                self._weights = WeightSample(self._trainer.model, complete)

    def _may_swap_weights(self) -> bool:
        """Whether a rescue may come, and the script has code in the loop. Other runs are spared the samples."""
        callbacks = list(map(id, self._trainer.callback_handler.callbacks))
        if callbacks != self._callbacks:
            self._callbacks = callbacks
            self._has_own_code = not self._context.why_no_rescue() and user_code.has_code_in_loop(self._trainer)
        return self._has_own_code
