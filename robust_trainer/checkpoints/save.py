"""Writes one checkpoint through upstream's save, so that a kill or a full disk at any moment loses no other.

A step may be saved a second time. The files that are there then wait beside the folder until the new ones are whole.
"""

import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..guard.context import Context
from ..runtime.files import with_retry
from ..upstream.transformers import layout, saving
from ..upstream.transformers.seams import Seam, Seams
from . import saved_tensors
from .state_file import STATE_FILE, Digest, SavedState

_PREVIOUS = ".previous"


@dataclass(frozen=True)
class RankShare:
    """What the first rank cannot know of another rank's part in a checkpoint."""

    files: dict[str, Digest]
    check_states: dict[str, Any]
    optimizer_finite: bool


class Save:
    """This rank's part in one checkpoint. Nothing here waits for another rank.

    Attributes:
        target: The checkpoint's folder.
        state: What its state file holds.
        limit: The `save_total_limit` that upstream was kept from applying, and that retention must apply.
        flaw: What is wrong with a file that a user's code wrote or edited.
        lacks_weights: Its files do not give the trained weights back.
    """

    def __init__(self, context: Context, target: Path, state: SavedState) -> None:
        self._context = context
        self._check_states = state.check_states()
        self._has_state_file = False
        self.target = target
        self.state = state
        self.limit: int | None = None
        self.flaw: str | None = None
        self.lacks_weights = False

    def write(self, upstream_save: Callable[[], Any], before_state: Callable[[], None]) -> Any:
        """Calls upstream's save, without its rotation. `before_state` comes before the trainer's state is written."""
        trainer, rotation = self._context.trainer, self._context.memory.rotation

        def write_trainer_state(call: Callable[..., Any], json_path: str) -> Any:
            if Path(json_path).parent.resolve() != self.target.resolve():
                return call(json_path)
            before_state()
            self._has_state_file = True
            self._store()  # before upstream's file, which marks the folder as complete
            result = call(json_path)
            self.take_digests(by_user=saving.has_own_writer(trainer))  # before an upload can begin
            if self.state.rescue or not saving.has_own_rotation(trainer):
                self.limit = rotation.suspend(trainer.args)
                seams.callback(rotation.resume, trainer.args)
            return result

        with _files_set_aside(self.target, self._is_mine), Seams(trainer) as seams:
            if self.state.rescue and trainer.args.should_save:  # so that one which a kill cuts short is known as ours
                self.target.mkdir(parents=True, exist_ok=True)
                self._has_state_file = True
                self._store()
            seams.around(Seam.WRITE_STATE, write_trainer_state)
            result = upstream_save()
        self.take_digests(by_user=trainer.args.should_save)
        return result

    def take_digests(self, by_user: bool) -> None:
        """Hashes this rank's files as they are now. The weight scan has not seen those that were written `by_user`."""
        before = self.state.files
        with self._context.optional(f"Taking the digests for {STATE_FILE}"):
            files = with_retry(self._own_digests)
            if by_user:
                self._drop_flawed(files, before)
            files |= {name: each for name, each in before.items() if not self._is_mine(name)}
            if files != before:
                self.update(files=files, failing=self.flaw or self.state.failing)

    def update(self, **changes: Any) -> None:
        """Changes fields of the state file."""
        self.state = replace(self.state, **changes)
        self._store()

    def note_missing_weights(self) -> None:
        self.lacks_weights = True
        self.update(failing=self.state.failing or "it does not hold the weights that were trained")

    def share(self) -> RankShare:
        return RankShare(
            files={name: digest for name, digest in self.state.files.items() if layout.rank_of(name) is not None},
            check_states=self._check_states,
            optimizer_finite=self.state.optimizer_finite,
        )

    def take_shares(self, shares: list[RankShare | None]) -> None:
        """Completes the state file with each rank's share. A rank that has not saved has none."""
        present = {str(rank): share for rank, share in enumerate(shares) if share is not None}
        files = dict(self.state.files)
        for share in present.values():
            files |= share.files
        states = {rank: share.check_states for rank, share in present.items()}
        self.update(
            files=files,
            rank_checks={rank: each for rank, each in states.items() if each != self._check_states},
            optimizer_finite=all(share.optimizer_finite for share in present.values()),
            all_ranks=len(present) == len(shares),
        )

    def _own_digests(self) -> dict[str, Digest]:
        names = filter(self._is_mine, layout.known_files(self.target))
        return {name: Digest.of(self.target / name, known=self.state.files.get(name)) for name in names}

    def _drop_flawed(self, files: dict[str, Digest], before: dict[str, Digest]) -> None:
        """A digest vouches for the tensors in its file, so a file that is not known to be sound must have none."""
        for name in layout.loadable_files(self.target):
            is_new = name in files and files[name] != before.get(name)
            try:
                flaw = saved_tensors.flaw(self._context, [self.target / name]) if is_new else None
            except OSError:
                del files[name]
                continue
            if flaw:
                self.flaw = flaw
                del files[name]

    def _is_mine(self, name: str) -> bool:
        owner = layout.rank_of(name)
        if owner is None:
            return bool(self._context.trainer.args.should_save)
        return owner == self._context.ranks.rank

    def _store(self) -> None:
        with self._context.optional(f"Saving {STATE_FILE}"):
            if self._has_state_file and self.target.is_dir():  # a callback may have moved it away
                with_retry(lambda: self.state.write(self.target))


def discard_previous(target: Path) -> None:
    """Deletes the files that a second save of a step had set aside. Call it once every rank has finished that save."""
    shutil.rmtree(_previous(target), ignore_errors=True)


def restore_previous(folder: Path) -> None:
    """Puts back the files that a save had set aside when it was killed."""
    for previous in folder.glob(f"_checkpoint-*{_PREVIOUS}"):
        target = folder / previous.name[1:].removesuffix(_PREVIOUS)
        if layout.step_of(target) is None:
            continue
        with suppress(OSError):  # a folder that cannot be read or written stays as it is
            names = _files_in(previous)
            is_replaced = not layout.defect(target) and all((target / name).exists() for name in names)
            if target.is_dir() and not is_replaced:
                _move(names, previous, target)
            discard_previous(target)


@contextmanager
def _files_set_aside(target: Path, is_mine: Callable[[str], bool]) -> Iterator[None]:
    """If the block fails, this rank's files come back. If not, those that it did not write again do."""
    names = list(filter(is_mine, with_retry(lambda: _files_in(target))))
    previous = _previous(target)
    try:
        _move(reversed(names), target, previous)
        yield
    except BaseException:
        _move(names, previous, target)
        if names and not _files_in(previous):
            discard_previous(target)
        raise
    _move([name for name in names if not (target / name).exists()], previous, target)


def _previous(target: Path) -> Path:
    return target.with_name(f"_{target.name}{_PREVIOUS}")  # neither rotation nor an upload takes a name like this


def _files_in(folder: Path) -> list[str]:
    """Upstream's files and ours. The one that marks a checkpoint as complete comes last."""
    names = layout.known_files(folder)
    if (folder / STATE_FILE).is_file():
        names.append(STATE_FILE)
    return sorted(names, key=lambda name: name == layout.TRAINER_STATE)


def _move(names: Iterable[str], source: Path, destination: Path) -> None:
    for name in names:
        with suppress(FileNotFoundError):  # nodes that share a disk may both get here
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).replace(destination / name)
