"""Whether the saved model will stop at the token with which its training answers end."""

from collections import Counter
from collections.abc import Iterator

from ...data.rendering import decode
from ...data.sample import Document
from ...data.special_tokens import SpecialTokens, special_tokens
from ...incidents import Incident, defaults, finding, quoted
from ...upstream import peft
from ...upstream.transformers import language_model, pretrained
from ..base import Run
from ..extra_hooks import SampleCheck

_TAIL = 8  # tokens
_RARE = 0.1  # of the documents


class StopToken(SampleCheck):
    name = "The check of the token that ends an answer"
    codes = defaults("stop_token_mismatch")

    def on_sample(self, run: Run, documents: list[Document]) -> Iterator[Incident]:
        answers = [learnt for each in documents if len(learnt := each.learnt.tolist()) > 1]
        stops = pretrained.stop_tokens(run.trainer, aligned=not run.is_preview)
        if not answers or stops is None or run.tokenizer is None or not language_model.is_causal(run.model):
            return
        tokens = special_tokens(run.tokenizer, run.model)
        if (ending := _usual_ending(answers, tokens)) is None:
            return
        token, tail = ending
        name, shown = tokens.name(token), quoted(decode(tail, run.tokenizer))
        mend = f"model.generation_config.eos_token_id = {[token, *(each for each in stops if each != token)]}"

        def misses(stops: list[int]) -> bool:
            stopped = sum(not {*stops}.isdisjoint(each[1:]) for each in answers)
            return token not in stops and stopped < _RARE * len(answers)

        if misses(stops):
            others = f"only at {', '.join(map(tokens.name, stops))}" if stops else "at no token"
            message = (
                f"the answers end with {name}, as in {shown}, but the saved model stops {others}. It will write on "
                f"past its answer.\nSet tokenizer.eos_token = {name} and {mend}."
            )
            yield finding("stop_token_mismatch", message, token=token, stops=stops)
        elif peft.configs(run.model) and (theirs := pretrained.published_stops(run.model)) and misses(theirs):
            message = (
                f"the answers end with {name}, at which the base model does not stop, and an adapter is saved without "
                f"a generation config.\nAfter loading it, set {mend}."
            )
            yield finding("stop_token_mismatch", message, severity="info", token=token, stops=theirs)


def _usual_ending(answers: list[list[int]], tokens: SpecialTokens) -> tuple[int, list[int]] | None:
    """The marker with which most answers end, and an example. Rows that are cut anywhere have the template's inside."""
    closing = tokens.turn_endings()
    markers = tokens.markers | tokens.stops
    counts, examples = Counter[int](), dict[int, list[int]]()
    for answer in answers:
        visible = (at for at in reversed(range(len(answer))) if decode([answer[at]], tokens.tokenizer).strip())
        inside = (at for at in reversed(range(len(answer))) if answer[at] in closing and answer[at] in tokens.markers)
        last = next(visible, None)
        if (at := last if last is not None and answer[last] in markers else next(inside, None)) is not None:
            counts[answer[at]] += 1
            examples.setdefault(answer[at], answer[: at + 1][-_TAIL:])
    return next(((token, examples[token]) for token, count in counts.items() if 2 * count > len(answers)), None)
