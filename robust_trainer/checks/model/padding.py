"""Checks that a row gives the same result alone as it does with the collator's padding."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from itertools import combinations
from typing import Any

from ...data.special_tokens import special_tokens
from ...incidents import Incident, defaults
from ...probes.batches import preview_batches
from ...probes.calls import CallWatcher, inputs_of_upstream
from ...probes.excerpts import Inputs
from ...probes.forward import forward_passes
from ...probes.padding import PaddedRow, PaddingProbe, most_padded_row
from ...upstream.transformers import collation, language_model
from ...upstream.transformers.seams import Seams
from ..base import Check, Run, Step

_MOST_STEPS = 4
_MOST_BATCHES = 4  # of each step

Remedy = Callable[[PaddedRow], PaddedRow]


class Padding(Check):
    """Tries the first padded row that the model gets, after its step. It only advises what it has seen to help."""

    name = "The check of the padding's effect"
    codes = defaults("padding_changes_result")

    def on_start(self, run: Run, seams: Seams) -> None:
        self._hooks = seams.enter_context(ExitStack())
        self._calls: list[CallWatcher] = []
        self._steps = 0
        self.follows_steps = run.rank == 0 and collation.collates_labels(run.trainer)

    def on_batch(self, run: Run, batch: Any) -> None:
        if len(self._calls) < _MOST_BATCHES:
            self._calls.append(self._hooks.enter_context(CallWatcher(run.trainer, batch)))

    def on_loss(self, run: Run, loss: Any, num_items: Any) -> None:
        self._hooks.close()

    def on_step(self, run: Run, step: Step) -> Iterator[Incident]:
        self._hooks.close()
        row = _first_padded_row(run, [call.inputs for call in self._calls])
        self._calls = []
        self._steps += 1
        self.follows_steps = row is None and self._steps < _MOST_STEPS
        if row is not None:
            yield from _judge(run, row)

    def on_preview(self, run: Run) -> Iterator[Incident]:
        if collation.passes_batch_to_model(run.trainer):
            batches = preview_batches(run.trainer, _MOST_BATCHES)
            if row := _first_padded_row(run, [inputs_of_upstream(run.trainer, batch) for batch in batches]):
                yield from _judge(run, row)


def _first_padded_row(run: Run, calls: list[Inputs | None]) -> PaddedRow | None:
    tokens = special_tokens(run.tokenizer, run.model)
    rows = (most_padded_row(inputs, run.model, tokens) for inputs in calls if inputs)
    return next(filter(None, rows), None)


def _judge(run: Run, row: PaddedRow) -> Iterator[Incident]:
    with forward_passes(run.trainer, is_rehearsal=run.is_rehearsal) as forward:
        probe = PaddingProbe(forward, row)
        change = probe.change(row)
        if change is None:
            return
        remedies = _fewest_remedies(probe, row, _remedies(run, row))

    model = type(language_model.base_model(run.model)).__name__
    side = "left" if row.left else "right"
    problem = (
        f"a row's result depends on its batch: padding on the {side} moved the logits of {model} by "
        f"{100 * change:.2g}%. The model is trained on something else than it will get for a row by itself."
    )
    advice = " ".join(remedies) or "This architecture reads its padding. Pad in the same way when you use the model."
    incident = run.finding("padding_changes_result", f"{problem}\n{advice}", side=side, relative_change=change)
    yield incident if remedies else incident.with_severity("info")


def _remedies(run: Run, row: PaddedRow) -> dict[str, Remedy]:
    """The changes of the padding that are open to the user, by their wording."""
    remedies: dict[str, Remedy] = {}
    if not row.is_masked:
        remedies["Have the collator pass an attention_mask that is 0 on the padding."] = PaddedRow.with_mask
    config = getattr(language_model.base_model(run.model), "config", None)
    expected = getattr(config, "pad_token_id", None)
    if expected is not None and expected != row.pad_token:
        wording = f"The model expects the pad token {expected}: load it with pad_token_id={row.pad_token}."
        remedies[wording] = partial(PaddedRow.padded_with, token=expected)
    if row.left:
        remedies['Pad on the right: set tokenizer.padding_side = "right".'] = PaddedRow.on_the_right
    else:
        remedies['Pad on the left: set tokenizer.padding_side = "left".'] = PaddedRow.on_the_left
    return remedies


def _fewest_remedies(probe: PaddingProbe, row: PaddedRow, remedies: dict[str, Remedy]) -> tuple[str, ...]:
    """Those that together make the padding harmless; none if no choice does."""
    for count in range(1, len(remedies) + 1):
        for chosen in combinations(remedies, count):
            mended = row
            for wording in chosen:
                mended = remedies[wording](mended)
            if probe.change(mended) is None:
                return chosen
    return ()
