"""Watches one save of the model, and has each folder proved that it writes.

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

from ..incidents import exception_line
from ..runtime.randomness import undisturbed
from ..upstream import peft, user_code
from ..upstream.kinds import Trainer
from ..upstream.transformers import layout, saving
from ..upstream.transformers.seams import Args, Argument, Kwargs
from .compare import Weights
from .proof import OWN_LAYOUT, UNSAVED_FILE, Proof, prove

_MOST_FILES = 1000  # of a subfolder, which may hold a dataset
Stamps = dict[str, tuple[int, int]]  # the size and the time of each file


class _Look(NamedTuple):
    proof: Proof
    stamps: Stamps


class SaveObserver:
    """Nothing here waits for another rank, and only a rank that writes the model does anything."""

    def __init__(self, trainer: Trainer, tracked: Mapping[str, int], folder: Any, is_checkpoint: bool = False) -> None:
        self._trainer, self._tracked = trainer, tracked
        self._declared, self._is_checkpoint = self._folder(folder), is_checkpoint
        self._is_on = bool(trainer.args.should_save) and trainer.model is not None
        self._before = {self._declared: _stamps(self._declared)} if self._is_on else {}
        self._looks: dict[Path, _Look] = {}

    def write(self, call: Callable[..., Any], args: Args, kwargs: Kwargs) -> Any:
        """Calls upstream's writer."""
        if not self._is_on:
            return call(*args, **kwargs)
        folder = self._folder(Argument.OUTPUT_DIR.of(args, kwargs))
        self._before[folder] = self._before[folder] if folder in self._before else _stamps(folder)
        gathered = dict(Argument.STATE_DICT.of(args, kwargs) or {})  # the writer empties the one that it is given
        result = call(*args, **kwargs)
        self._look(folder, gathered)
        return result

    def cancel(self) -> None:
        """The model is not being saved after all."""
        self._is_on = False

    def proofs(self) -> Iterator[Proof]:
        for folder in list(self._looks or self._before) if self._is_on else ():
            stamps, look = _stamps(folder), self._looks.get(folder)
            written = dict(_of_the_model(stamps).items() - self._before[folder].items())
            is_untouched = all("/" in name for name in written)
            if look is None and is_untouched and saving.has_own_writer(self._trainer):  # any model there is another's
                look = _Look(Proof(folder, self._is_checkpoint, skipped=OWN_LAYOUT), {})
            elif look is None or (folder.is_dir() and look.stamps != _of_the_model(stamps)):
                look = self._look(folder, {})
            yield self._excused(look.proof, stamps)

    def _folder(self, given: Any) -> Path:
        return Path(given if isinstance(given, str | os.PathLike) else str(self._trainer.args.output_dir)).absolute()

    def _look(self, folder: Path, gathered: Weights) -> _Look:
        proof = Proof(folder, self._is_checkpoint and folder == self._declared)
        try:
            with undisturbed(self._trainer.args.device):
                proof = prove(self._trainer, proof, gathered, self._tracked)
        except Exception as error:
            proof = replace(proof, skipped=exception_line(error), error=error)
        self._looks[folder] = _Look(proof, _of_the_model(_stamps(folder)))
        return self._looks[folder]

    def _excused(self, proof: Proof, stamps: Stamps) -> Proof:
        """Steps aside if the script has written files of its own that are large enough for the missing weights."""
        trainer, before = self._trainer, self._before[proof.folder]
        if not proof.missing or proof.altered or proof.skipped:
            return proof
        in_callback = proof.is_checkpoint and user_code.has_callback(trainer, "on_save")
        if not in_callback and not saving.has_own_writer(trainer):
            return proof
        is_adapter = bool(peft.configs(trainer.model))
        fresh = [name for name, stamp in stamps.items() if before.get(name) != stamp and name != UNSAVED_FILE]
        own = [name for name in fresh if layout.may_be_users_weights(name, is_adapter)]
        if not own or sum(stamps[name][0] for name in own) < proof.missing_values:
            return proof
        if proof.kept_in:
            proof.kept_in.unlink(missing_ok=True)
        return Proof(proof.folder, proof.is_checkpoint, skipped=f"the script saves weights itself, in {own[0]}")


def _stamps(folder: Path) -> Stamps:
    """Of the files in a folder and in its subfolders, other than checkpoints."""
    found, files = {}, list[Path]()
    with suppress(OSError):
        for each in filter(lambda path: layout.step_of(path) is None, folder.iterdir()):
            files += islice(each.glob("*"), _MOST_FILES) if each.is_dir() else [each]
    for file in filter(os.path.isfile, files):
        with suppress(OSError):
            stat = file.stat()
            found[file.relative_to(folder).as_posix()] = stat.st_size, stat.st_mtime_ns
    return found


def _of_the_model(stamps: Stamps) -> Stamps:
    return {name: stamp for name, stamp in stamps.items() if layout.is_models(name)}
