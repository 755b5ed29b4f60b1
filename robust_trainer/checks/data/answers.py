"""Finds answers that do not belong to their prompts.

A task that the model cannot do yet looks the same at first. So it warns only if the model can follow both the prompts
and the answers by themselves, which it cannot with digits, keys or a cipher. Answers that are short or mostly alike,
such as classes, are not judged.
"""

from collections.abc import Iterator

from ...data.exchanges import exchanges, telling
from ...data.sample import Document
from ...incidents import Incident, defaults
from ...probes.forward import forward_passes
from ...probes.prompts import FEWEST_ROWS, MOST_ROWS, mean_gain, unrelated
from ...probes.scoring import longest_row
from ...upstream.kinds import is_kto
from ...upstream.transformers import language_model
from ..base import Run
from ..pretrained_rows import PretrainedRowsCheck

_LONGEST_ROW = 1024  # tokens


class Answers(PretrainedRowsCheck):
    """Asks the pretrained model whether a few answers are likelier after their own prompts than after others."""

    name = "The check that answers belong to their prompts"
    codes = defaults("answers_unrelated")
    rows_needed = MOST_ROWS

    def before_training(self, run: Run) -> Iterator[Incident]:
        has_answers = language_model.target(run.model) in ("next token", "sequence")
        if has_answers and not is_kto(run.trainer):  # KTO's undesirable answers may be any
            yield from super().before_training(run)

    def on_rows(self, run: Run, rows: list[Document]) -> Iterator[Incident]:
        longest = min(longest_row(run.model), _LONGEST_ROW)
        chosen = telling(exchanges(run.trainer, rows), MOST_ROWS, longest)
        if len(chosen) < FEWEST_ROWS:
            return
        with forward_passes(run.trainer, is_rehearsal=run.is_rehearsal) as forward:
            measured = unrelated(forward, chosen)
        if measured:
            gain = mean_gain(measured)
            yield run.finding(
                "answers_unrelated",
                f"the answers do not seem to belong to their prompts. In {len(measured)} rows, their loss is "
                f"{gain.own:.2f} after their own prompt and {gain.other:.2f} after another row's.\n"
                "Print a few rows. Look for a column that was shuffled, sorted or filtered by itself.",
                rows_scored=len(measured),
                own_prompt_loss=gain.own,
                other_prompt_loss=gain.other,
            )
