"""The private file with a model's replies. A run writes it and `report` reads it, so this imports no torch."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from ..upstream.transformers import layout
from .files import decode, replacing, with_retry

REPLIES_FILE = "_robust_trainer_replies.json"  # upstream never uploads a name that begins with an underscore
_FORMAT = 1


@dataclass(kw_only=True)
class Reply:
    """What a model wrote for one prompt.

    Attributes:
        tokens: How many it wrote, without a stop token.
        stopped: It ended by itself. Otherwise the guard's limit on time or length has cut it off.
        is_empty: It stopped without a visible character.
        loops: It was cut off while it repeated the same few tokens.
    """

    text: str
    tokens: int
    stopped: bool
    is_empty: bool = False
    loops: bool = False


@dataclass(kw_only=True)
class Sample:
    """A prompt with the answer that the data wants, and the model's replies. `key` is a checksum of its tokens."""

    key: int
    prompt: str
    wanted: str
    before: Reply | None = None
    after: Reply | None = None


@dataclass(kw_only=True)
class RankedCompletion:
    """The best or the worst completion of a rollout, with its total reward."""

    when: Literal["early", "late"]
    rank: Literal["best", "worst"]
    step: int
    reward: float
    prompt: str
    completion: str


@dataclass(kw_only=True)
class Replies:
    """The content of the file. docs/files.md describes each field."""

    run: str
    held_out: bool = False
    text_left_out: bool = False
    samples: list[Sample] = field(default_factory=list)
    rollouts: list[RankedCompletion] = field(default_factory=list)

    def write(self, folder: Path) -> None:
        """Replaces the file in one move."""
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(folder / REPLIES_FILE) as draft:
            draft.write_text(json.dumps({"format_version": _FORMAT, **asdict(self)}, indent=1))

    @classmethod
    def read(cls, folder: Path) -> Replies:
        """The replies in an output folder. Raises `ValueError` for a file that this release cannot use."""
        return decode(with_retry(lambda: layout.read_json(folder / REPLIES_FILE)), cls, _FORMAT)

    def without_text(self) -> Replies:
        """The same record with its counts alone. A reply may recite the dataset, so its text goes too."""
        samples = [
            replace(each, prompt="", wanted="", before=_blank(each.before), after=_blank(each.after))
            for each in self.samples
        ]
        rollouts = [replace(each, prompt="", completion="") for each in self.rollouts]
        return replace(self, text_left_out=True, samples=samples, rollouts=rollouts)

    def table(self) -> list[dict[str, str]]:
        """One row for each sample or completion, by the titles of the columns."""
        rows = [
            {"prompt": each.prompt, "wanted": each.wanted, "before": _shown(each.before), "after": _shown(each.after)}
            for each in self.samples
        ]
        for each in self.rollouts:
            rollout = f"the {each.rank} of step {each.step:,}, with a reward of {each.reward:.4g}"
            rows.append({"rollout": rollout, "prompt": each.prompt, "completion": each.completion})
        return rows


def _blank(reply: Reply | None) -> Reply | None:
    if reply is None:
        return None
    return replace(reply, text="")


def _shown(reply: Reply | None) -> str:
    if reply is None:
        return "[not asked]"
    if reply.is_empty:
        return "[nothing]"
    if reply.stopped:
        return reply.text
    return f"{reply.text} [cut off at token {reply.tokens}]"
