"""The prepared rows of DPO, KTO and reward models: their columns, and what `max_length` does to them."""

from collections.abc import Collection
from typing import NamedTuple

from ..kinds import Trainer, is_reward_model

PROMPTS = ("prompt_ids", "prompt_input_ids")
ANSWERS = (
    ("chosen_ids", "rejected_ids"),
    ("chosen_input_ids", "rejected_input_ids"),
    ("completion_ids",),
    ("answer_input_ids",),
)
_KEPT = "completion_labels"  # the oldest KTO stores each row both whole and as it is cut
COLUMNS = (*PROMPTS, *(name for names in ANSWERS for name in names), _KEPT)
DERIVED = ("KL_", "ref_", "reference_")  # such columns depend on a row's neighbours


class Pairing(NamedTuple):
    """The layout of one trainer's preference rows, and how they are truncated.

    Attributes:
        prompt: The column of the prompt; `None` where each answer includes it.
        answers: The chosen and the rejected answer's, or KTO's one.
        kept: The column of the labels that are left after the cut, if it is stored.
        drops: A row that is over `limit` is dropped, and not cut.
        earlier_limits: The lengths to which the oldest trl has cut columns while it tokenized, by argument and column.
    """

    prompt: str | None
    answers: tuple[str, ...]
    kept: str | None
    limit: int | None
    keeps_end: bool
    drops: bool
    earlier_limits: dict[tuple[str, str], int]

    @property
    def columns(self) -> list[str]:
        """All the token columns that it names."""
        return [name for name in (self.prompt, *self.answers, self.kept) if name]


def pairing(trainer: Trainer, columns: Collection[str]) -> Pairing | None:
    """The layout of rows with these columns; `None` where only the collator tokenizes them, as with images."""
    answers = next((names for names in ANSWERS if all(name in columns for name in names)), None)
    if answers is None:
        return None
    args = vars(trainer.args)
    drops = is_reward_model(trainer)
    prompt = None if drops else next((name for name in PROMPTS if name in columns), None)
    earlier = [("max_prompt_length", prompt)]
    if len(answers) > 1:
        earlier += [("max_completion_length", name) for name in answers]
    return Pairing(
        prompt=prompt,
        answers=answers,
        kept=_KEPT if _KEPT in columns else None,
        limit=args.get("max_length"),
        keeps_end=args.get("truncation_mode") == "keep_end",
        drops=drops,
        earlier_limits={(name, column): args[name] for name, column in earlier if column and args.get(name)},
    )
