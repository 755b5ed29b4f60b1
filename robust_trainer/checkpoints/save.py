"""Writes one checkpoint through upstream's save, so that a kill or a full disk at any moment loses no other."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..context import Context
from ..upstream import layout, saving
from ..upstream.seams import Seam, Seams
from . import digests, overwrite, stored
from .record import STATE_FILE, Record


class Save:
    """This rank's part in one checkpoint. Nothing here waits for another rank.

    Attributes:
        rotation: Upstream's call to delete old checkpoints, which was held back.
        flaw: What is wrong with a file that a user's code wrote or edited.
        is_refuted: Its files do not give the trained weights back.
    """

    def __init__(self, context: Context, target: Path, record: Record) -> None:
        self._context, self.target, self.record = context, target, record
        self._states = record.states()
        self._has_state_file = False
        self.rotation: saving.Rotation | None = None
        self.flaw: str | None = None
        self.is_refuted = False

    def write(self, upstream_save: Callable[[], Any]) -> Any:
        trainer = self._context.trainer

        def hold(rotation: saving.Rotation) -> None:
            self.rotation = rotation

        def write_state(call: Callable[..., Any], json_path: str) -> Any:
            if Path(json_path).parent.resolve() != self.target.resolve():
                return call(json_path)
            self._has_state_file = True
            self._store()  # before upstream's file, which marks the folder as complete
            result = call(json_path)
            self.seal(by_user=saving.has_own_writer(trainer))  # before an upload can begin
            saving.hold_rotation(seams, trainer, hold)
            return result

        with overwrite.files_set_aside(self.target, self._is_mine), Seams(trainer) as seams:
            seams.around(Seam.WRITE_STATE, write_state)
            result = upstream_save()
        self.seal(by_user=trainer.args.should_save)
        return result

    def seal(self, by_user: bool) -> None:
        """Takes the digests of this rank's files as they are now. The weight scan has not seen what came `by_user`."""
        context, before = self._context, self.record.files
        with context.checks.optional(f"Taking the digests for {STATE_FILE}"):
            files = digests.take(self.target, filter(self._is_mine, layout.known_files(self.target)), before)
            fresh = [name for name in layout.loadable_files(self.target) if files.get(name) != before.get(name)]
            for name in fresh if by_user else ():
                if name in files and (flaw := stored.flaw(context, [self.target / name])):
                    self.flaw = flaw
                    del files[name]
            files |= {name: each for name, each in before.items() if not self._is_mine(name)}
            if files != before:
                self.record = replace(self.record, files=files, failing=self.flaw or self.record.failing)
                self._store()

    def refute(self) -> None:
        self.is_refuted = True
        self.record = replace(
            self.record, failing=self.record.failing or "it does not hold the weights that were trained"
        )
        self._store()

    def share(self) -> tuple[dict[str, digests.Digest], dict[str, Any], bool]:
        """What the first rank cannot know: this rank's own files, its checks' states, and its optimizer's shard."""
        own = {name: digest for name, digest in self.record.files.items() if layout.rank_of(name) is not None}
        return own, self._states, self.record.optimizer_finite

    def take_shares(self, shares: list[tuple[dict[str, digests.Digest], dict[str, Any], bool] | None]) -> None:
        present = {rank: share for rank, share in enumerate(shares) if share is not None}
        self.record = replace(
            self.record,
            files=self.record.files | {name: each for files, _, _ in present.values() for name, each in files.items()},
            rank_checks={str(rank): states for rank, (_, states, _) in present.items() if states != self._states},
            optimizer_finite=all(finite for _, _, finite in present.values()),
            all_ranks=len(present) == len(shares),
        )
        self._store()

    def _is_mine(self, name: str) -> bool:
        owner = layout.rank_of(name)
        return self._context.trainer.args.should_save if owner is None else owner == self._context.ranks.rank

    def _store(self) -> None:
        if self._has_state_file and self.target.is_dir():  # a callback may have moved it away
            with self._context.checks.optional(f"Saving {STATE_FILE}"):
                self.record.write(self.target)
