"""Checks that the saved model will stop at the token with which its training answers end."""

from collections import Counter
from collections.abc import Iterator

from ...data.rendering import decode
from ...data.sample import Document
from ...data.special_tokens import SpecialTokens, special_tokens
from ...incidents import Incident, defaults
from ...runtime.text import quoted
from ...upstream import peft
from ...upstream.transformers import language_model, pretrained
from ..base import Run
from ..extra_hooks import SampleCheck

_TAIL = 8  # tokens of an answer that a message shows
_RARE = 0.1  # of the documents


class StopToken(SampleCheck):
    """Compares the usual ending of the sampled answers with the stop tokens of the generation config."""

    name = "The check of the token that ends an answer"
    codes = defaults("stop_token_mismatch")

    def on_sample(self, run: Run, documents: list[Document]) -> Iterator[Incident]:
        answers = [document.learnt.tolist() for document in documents if len(document.learnt) > 1]
        stops = pretrained.stop_tokens(run.trainer, aligned=not run.is_preview)
        if not answers or stops is None or run.tokenizer is None or not language_model.is_causal(run.model):
            return
        tokens = special_tokens(run.tokenizer, run.model)
        if (ending := _usual_ending(answers, tokens)) is None:
            return
        token, tail = ending
        name = tokens.name(token)
        shown = quoted(decode(tail, run.tokenizer))
        remedy = f"model.generation_config.eos_token_id = {[token, *(stop for stop in stops if stop != token)]}"

        def runs_past(stops: list[int]) -> bool:
            stopped = sum(not {*stops}.isdisjoint(answer[1:]) for answer in answers)
            return token not in stops and stopped < _RARE * len(answers)

        if runs_past(stops):
            others = f"only at {', '.join(map(tokens.name, stops))}" if stops else "at no token"
            message = (
                f"the answers end with {name}, as in {shown}, but the saved model stops {others}. It will write on "
                f"past its answer.\nSet tokenizer.eos_token = {name} and {remedy}."
            )
            yield run.finding("stop_token_mismatch", message, token=token, stops=stops)
        elif peft.configs(run.model) and (published := pretrained.published_stops(run.model)) and runs_past(published):
            message = (
                f"the answers end with {name}, at which the base model does not stop, and an adapter is saved without "
                f"a generation config.\nAfter loading it, set {remedy}."
            )
            yield run.finding("stop_token_mismatch", message, token=token, stops=published).with_severity("info")


def _usual_ending(answers: list[list[int]], tokens: SpecialTokens) -> tuple[int, list[int]] | None:
    """The marker with which most answers end, and the last tokens of one such answer."""
    turn_markers = tokens.turn_endings() & tokens.markers
    counts: Counter[int] = Counter()
    examples: dict[int, list[int]] = {}
    for answer in answers:
        place = _place_of_ending(answer, tokens, turn_markers)
        if place is not None:
            counts[answer[place]] += 1
            examples.setdefault(answer[place], answer[: place + 1][-_TAIL:])
    for token, count in counts.items():
        if 2 * count > len(answers):
            return token, examples[token]
    return None


def _place_of_ending(answer: list[int], tokens: SpecialTokens, turn_markers: frozenset[int]) -> int | None:
    """That of the last visible token, if it is a marker. A row that was cut anywhere has the template's inside."""
    backwards = range(len(answer))[::-1]
    last = next((place for place in backwards if decode([answer[place]], tokens.tokenizer).strip()), None)
    if last is not None and (answer[last] in tokens.markers or answer[last] in tokens.stops):
        return last
    return next((place for place in backwards if answer[place] in turn_markers), None)
