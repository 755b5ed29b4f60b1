"""Where a run stands in its data, and how a resumed run gets back there.

Upstream counts the batches to skip, and restores the generators once it has fetched the next ones. That is the unbroken
run only if the order of an epoch depends on nothing but its number, and making a batch draws no random number.
"""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
from transformers.trainer_utils import has_length

from ..guard.context import Context
from ..messages import resume as messages
from ..runtime.randomness import Generators, RandomState, undisturbed
from ..upstream import engines
from ..upstream.torch import dataloader
from ..upstream.transformers import data_order, saving, training_loop
from ..upstream.transformers.seams import Argument, Seam, Seams
from ..upstream.versions import RESTORES_RANDOM_STATE_AT_END, RESUMES_IN_OWN_ORDER

_WATCHED_WINDOWS = 8  # of a loop, besides the first of each pass


@dataclass(frozen=True, kw_only=True)
class Position:
    """A place in the data, as a checkpoint keeps it.

    Attributes:
        passes: How many passes over the data had ended.
        windows: How many steps' batches had been fetched in this one.
        pass_random: The generators before the pass, if fetching draws from them.
        window_random: The same before the last of those windows.
    """

    passes: int = 0
    windows: int = 0
    pass_random: str = ""
    window_random: str = ""


@dataclass(frozen=True, kw_only=True)
class _Mark:
    passes: int = 0
    windows: int = 0
    batches: int = 0
    pass_random: RandomState | None = None
    window_random: RandomState | None = None


class DataPosition:
    """Follows the windows of one loop, and takes over the pass in which it resumes if upstream would go astray."""

    def __init__(self, context: Context, seams: Seams) -> None:
        self._context = context
        self._trainer = context.trainer
        self._seams = seams
        self._devices = engines.devices(context.trainer)
        self._generators = Generators(self._devices)
        self._loader: Any = context.trainer.callback_handler.train_dataloader
        self._is_stream = not has_length(self._loader)
        self._fetched = _Mark()
        self._trained = _Mark()
        self._watched = 0
        self._draws = False
        self._upstreams_iterator: Any = None
        self._own_iterator: Iterator[Any] | None = None
        self._to_reach: tuple[Path, Position] | None = None
        self._counts_passes = False  # upstream's count is wrong
        self._left_to_upstream: Path | None = None  # the checkpoint, until the first window after it

    # Resuming.

    def resume(self, checkpoint: Path, stored: Any, mend: bool) -> list[str]:
        """Returns what upstream gets wrong in this resume, and with `mend` puts it right. Every rank must call this."""
        saved = _decoded(stored)
        place = self._place(saved)
        if self._trainer.args.ignore_data_skip or not dataloader.is_prepared(self._loader):
            self._fetched = self._trained = _Mark(passes=place.passes)
            return []
        faults = list(self._faults(place))
        faults = list(dict.fromkeys(each for of_rank in self._context.ranks.gather(faults) for each in of_rank))
        self._draws = bool(place.pass_random)
        self._fetched = self._trained = _Mark(
            passes=place.passes,
            windows=place.windows,
            batches=place.windows * self._trainer.args.gradient_accumulation_steps,
            pass_random=self._decoded_random(place.pass_random),
            window_random=self._decoded_random(place.window_random),
        )
        if faults and mend:
            self._catch_up(place)
            self._counts_passes = self._is_stream
            if place.windows or self._is_stream:
                self._to_reach = checkpoint, place
        elif self._is_stream and not RESTORES_RANDOM_STATE_AT_END:
            self._left_to_upstream = checkpoint
        return faults

    def _place(self, saved: Position | None) -> Position:
        """The saved position, unless it does not fit this run's batches. Then it is where upstream will go on."""
        done = self._context.steps_done
        if self._is_stream:
            return saved or Position(windows=done)
        passes, windows = divmod(done, training_loop.windows_a_pass(self._trainer))
        if saved and windows and (saved.passes, saved.windows) == (passes, windows):
            return saved
        return Position(passes=passes, windows=windows)

    def _faults(self, place: Position) -> Iterator[str]:
        sampler = data_order.sampler_of(self._loader)
        loses_epoch = place.windows and not RESUMES_IN_OWN_ORDER and hasattr(sampler, "set_epoch")
        if place.passes and self._is_stream:
            yield "start the stream again at its first row"
        elif place.passes and (loses_epoch or dataloader.has_own_generator(sampler)):
            yield "repeat the order of the first epoch"
        if place.windows and place.pass_random:
            yield "draw other random numbers for the order of the rows, or for the batches"
        if getattr(self._loader, "persistent_workers", False):
            yield "draw new seeds for the persistent workers"

    def _catch_up(self, place: Position) -> None:
        """Does to the sampler and to the workers what the earlier passes and evaluations have done to them."""
        with undisturbed(self._context.ranks.device):
            sampler = data_order.sampler_of(self._loader)
            if dataloader.has_own_generator(sampler):
                for _ in range(place.passes):
                    _discard(iter(sampler), None)
            if place.passes:
                dataloader.start_persistent_workers(self._loader)
            for loader in training_loop.persistent_evaluation_loaders(self._trainer):
                dataloader.start_persistent_workers(loader)

    def _reach(self, checkpoint: Path, place: Position) -> Iterator[Any]:
        """A pass over the run's own loader, at the batch after the checkpoint's last.

        The loader makes each batch while it hands out the one before. So the next one was made during the last
        window, which is fetched again from the generators that it found.
        """
        mark = self._fetched
        size = self._trainer.args.gradient_accumulation_steps
        repeated = size if mark.window_random and place.windows else 0
        earlier = place.windows * size - repeated
        self._loader.set_epoch(place.passes)
        skipped = dataloader.skip_in_next_pass(self._loader, max(earlier - 1, 0))
        batches: Iterator[Any] = iter(self._loader)
        if mark.pass_random and place.windows:
            mark.pass_random.restore()
        _discard(batches, earlier - skipped)
        if mark.window_random and repeated:
            mark.window_random.restore()
            _discard(batches, repeated)

        saving.load_random_state(self._trainer, checkpoint)
        self._seams.wrap(self._trainer, Seam.LOAD_RANDOM_STATE.value, lambda *_, **__: None)  # upstream's is too late
        return batches

    def _resume_at_end_of_stream(self, checkpoint: Path) -> None:
        """Only now does it show that the checkpoint was saved at a stream's last batch."""
        context = self._context
        incident = messages.upstream_resumes_inexactly(checkpoint, ["not restore the random generators"])
        if context.config.mend:
            saving.load_random_state(self._trainer, checkpoint)
            incident = incident.as_mended(messages.RESUMES_EXACTLY)
        context.journal.record(incident.at_step(context.steps_done), local=True)

    def _decoded_random(self, text: str) -> RandomState | None:
        return RandomState.decoded(text, self._devices) if text else None

    # Following the loop.

    def fetch(
        self, call: Callable[..., Any], note_start: Callable[[], RandomState], /, *args: Any, **kwargs: Any
    ) -> tuple[list[Any], Any]:
        """Fetches a window. `note_start` is called just before, and gives the state of the generators."""
        iterator = Argument.ITERATOR.of(args, kwargs)
        if iterator is not self._upstreams_iterator:
            self._open_pass(iterator)
        if self._own_iterator is not None:
            args, kwargs = Argument.ITERATOR.replaced(self._own_iterator, args, kwargs)
        before = note_start()
        batches, num_items = call(*args, **kwargs)
        if batches:
            self._note_window(before, len(batches))
        elif self._left_to_upstream is not None:
            self._resume_at_end_of_stream(self._left_to_upstream)
        self._left_to_upstream = None
        return batches, num_items

    def note_update(self) -> None:
        """The windows that have been fetched are now in the weights."""
        self._trained = self._fetched
        if self._counts_passes:
            training_loop.set_place_in_stream(self._trainer, self._fetched.passes, self._fetched.batches)

    def note_epoch_end(self) -> None:
        self._fetched = self._trained = _Mark(passes=self._fetched.passes + 1)

    def state(self) -> dict[str, Any]:
        """What a checkpoint of the last finished step keeps."""
        mark = self._trained
        position = Position(passes=mark.passes, windows=mark.windows)
        if self._draws and mark.pass_random and mark.window_random:
            position = replace(
                position, pass_random=mark.pass_random.encoded(), window_random=mark.window_random.encoded()
            )
        return vars(position)

    def _open_pass(self, iterator: Any) -> None:
        self._upstreams_iterator = iterator
        self._own_iterator = None
        if self._to_reach is not None:
            self._own_iterator = self._reach(*self._to_reach)
            self._to_reach = None
        elif self._counts_passes:
            self._loader.set_epoch(self._fetched.passes)

    def _note_window(self, before: RandomState, batches: int) -> None:
        mark = self._fetched
        opens_pass = not mark.windows
        self._watched += 1
        is_resumed_by_upstream = self._watched == 1 and not opens_pass and self._own_iterator is None
        if not self._draws and (opens_pass or self._watched <= _WATCHED_WINDOWS):
            after = self._generators.state()
            may_draw_seed = opens_pass or is_resumed_by_upstream
            is_only_seed = may_draw_seed and after.equals(dataloader.after_drawing_seed(before))
            self._draws = not is_only_seed and not after.equals(before)
        self._fetched = _Mark(
            passes=mark.passes,
            windows=mark.windows + 1,
            batches=mark.batches + batches,
            pass_random=before if opens_pass else mark.pass_random,
            window_random=before,
        )


def _decoded(stored: Any) -> Position | None:
    with suppress(ValueError, TypeError, msgspec.ValidationError):
        position = msgspec.convert(stored, Position)
        if min(position.passes, position.windows) >= 0:
            return position
    return None


def _discard(items: Iterator[Any], count: int | None) -> None:
    for _ in islice(items, count):
        pass
