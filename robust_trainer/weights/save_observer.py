"""Watches one save of the model, and makes a proof of each folder that it writes.

Files are compared with the weights right after upstream has written them, because a script may swap its weights for
the save alone. They are judged only when the script has had its turn, because it may save more of them itself.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from ..runtime.randomness import undisturbed
from ..runtime.text import exception_line
from ..upstream import peft, user_code
from ..upstream.kinds import Trainer
from ..upstream.transformers import layout, saving
from ..upstream.transformers.seams import Args, Argument, Kwargs
from .compare import Weights
from .proof import OWN_LAYOUT, UNSAVED_FILE, Proof, prove

_MOST_FILES = 1000  # of a subfolder, which may hold a dataset


class _FileStat(NamedTuple):
    size: int
    modified_ns: int


_Listing = dict[str, _FileStat]  # by the path within a folder


class _ProvedFolder(NamedTuple):
    """A proof, and the model's files as they were when it was made."""

    proof: Proof
    model_files: _Listing


class SaveObserver:
    """Follows one save: route upstream's writer through `write`, and ask for the `proofs` when the save is over.

    Nothing here waits for another rank, and only a rank that writes the model does anything. `folder` is the one that
    the save was asked for, and `batches_before` is `proof.batches_tracked` from before the training.
    """

    def __init__(
        self, trainer: Trainer, batches_before: Mapping[str, int], folder: Any, is_checkpoint: bool, mend: bool
    ) -> None:
        self._trainer = trainer
        self._batches_before = batches_before
        self._asked_folder = self._resolve(folder)
        self._is_checkpoint = is_checkpoint
        self._mend = mend
        self._is_active = bool(trainer.args.should_save) and trainer.model is not None
        self._files_before: dict[Path, _Listing] = {}
        self._proved: dict[Path, _ProvedFolder] = {}
        if self._is_active:
            self._files_before[self._asked_folder] = _list_files(self._asked_folder)

    def write(self, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Calls upstream's writer, and compares what it has written with the weights."""
        if not self._is_active:
            return call(*args, **kwargs)
        folder = self._resolve(Argument.OUTPUT_DIR.of(args, kwargs))
        if folder not in self._files_before:
            self._files_before[folder] = _list_files(folder)
        gathered = dict(Argument.STATE_DICT.of(args, kwargs) or {})  # the writer empties the one that it is given
        result = call(*args, **kwargs)
        self._prove(folder, gathered)
        return result

    def cancel(self) -> None:
        """The model is not being saved after all."""
        self._is_active = False

    def proofs(self) -> Iterator[Proof]:
        """A proof for each folder that upstream's writer wrote, or else for the one that was asked for."""
        if not self._is_active:
            return
        for folder in list(self._proved or self._files_before):
            files = _list_files(folder)
            yield self._unless_saved_by_script(self._current_proof(folder, files), files)

    def _resolve(self, folder: Any) -> Path:
        if not isinstance(folder, str | os.PathLike):
            folder = str(self._trainer.args.output_dir)
        return Path(folder).absolute()

    def _current_proof(self, folder: Path, files: _Listing) -> Proof:
        """The proof from right after the write, or a new one if the script has written the model's files since."""
        model_files = _model_files(files)
        if proved := self._proved.get(folder):
            if not folder.is_dir() or proved.model_files == model_files:
                return proved.proof
        elif saving.has_own_writer(self._trainer):
            written = model_files.items() - self._files_before[folder].items()
            if all("/" in name for name, _ in written):  # any model in the folder itself is another's
                return Proof(folder=folder, is_checkpoint=self._is_checkpoint, skipped=OWN_LAYOUT)
        return self._prove(folder, gathered={})

    def _prove(self, folder: Path, gathered: Weights) -> Proof:
        proof = Proof(folder=folder, is_checkpoint=self._is_checkpoint and folder == self._asked_folder)
        try:
            with undisturbed(self._trainer.args.device):
                proof = prove(self._trainer, proof, gathered, self._batches_before, self._mend)
        except Exception as error:
            proof = replace(proof, skipped=exception_line(error), error=error)
        self._proved[folder] = _ProvedFolder(proof=proof, model_files=_model_files(_list_files(folder)))
        return proof

    def _unless_saved_by_script(self, proof: Proof, files: _Listing) -> Proof:
        """Gives no verdict if the script has written files of its own that are large enough for the missing weights."""
        trainer = self._trainer
        if not proof.missing or proof.altered or proof.skipped:
            return proof
        may_save_in_callback = proof.is_checkpoint and user_code.has_callback(trainer, "on_save")
        if not may_save_in_callback and not saving.has_own_writer(trainer):
            return proof
        is_adapter = bool(peft.configs(trainer.model))
        before = self._files_before[proof.folder]
        written = [name for name, stat in files.items() if before.get(name) != stat and name != UNSAVED_FILE]
        own = [name for name in written if layout.may_be_users_weights(name, is_adapter)]
        if not own or sum(files[name].size for name in own) < proof.missing_values:
            return proof
        if proof.kept_in:
            proof.kept_in.unlink(missing_ok=True)
        reason = f"the script saves weights itself, in {own[0]}"
        return Proof(folder=proof.folder, is_checkpoint=proof.is_checkpoint, skipped=reason)


def _list_files(folder: Path) -> _Listing:
    """The files in a folder and in its subfolders, other than checkpoints."""
    paths: list[Path] = []
    with suppress(OSError):
        for path in folder.iterdir():
            if layout.step_of(path) is not None:
                continue
            if path.is_dir():
                paths += islice(path.glob("*"), _MOST_FILES)
            else:
                paths.append(path)
    listing = {}
    for file in filter(os.path.isfile, paths):
        with suppress(OSError):
            stat = file.stat()
            listing[file.relative_to(folder).as_posix()] = _FileStat(size=stat.st_size, modified_ns=stat.st_mtime_ns)
    return listing


def _model_files(files: _Listing) -> _Listing:
    return {name: stat for name, stat in files.items() if layout.is_model_file(name)}
