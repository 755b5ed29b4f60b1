"""Whether the training text has the form in which the model will be prompted."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from operator import eq
from typing import Any, NamedTuple

from ...data.rendering import decode
from ...data.sample import Document, Rendered, conversations, learns_tokens, text_of
from ...incidents import Incident, defaults, finding, listed, quoted
from ...upstream.trl import chat
from ..base import Run
from ..extra_hooks import SampleCheck

_QUESTION, _ANSWER = "4826", "7391"
_BARRED = re.compile(r"<[|\uff5c][^<>\s]{1,40}[|\uff5c]>")
_TAG = re.compile(r"<[^<>\s]{1,40}>")
_ROLE = re.compile(r"<.(system|user|assistant|prompter|human|bot|model).>", re.IGNORECASE)  # Zephyr's are plain text
_REASONING = re.compile(r"think|thought|reason|channel", re.IGNORECASE)
_EDGE = 12  # characters by which the start and the end of a header are recognised
_DOCUMENTS, _TOKENS = 32, 2048

# The markers of published formats. Any other tag in plain text is a separator of the user's own.
_PUBLISHED = {
    *("<|im_start|>", "<|im_end|>", "<|im_sep|>", "<|im_middle|>"),  # ChatML and its kin
    *("<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>"),  # Llama
    *("<|eot_id|>", "<|eom_id|>", "<|header_start|>", "<|header_end|>", "<|eot|>", "<|eom|>"),
    *("<start_of_turn>", "<end_of_turn>"),  # Gemma
    *("<|START_OF_TURN_TOKEN|>", "<|END_OF_TURN_TOKEN|>", "<|USER_TOKEN|>", "<|CHATBOT_TOKEN|>"),  # Cohere
    *("<|start_of_role|>", "<|end_of_role|>"),  # Granite
    *("<\uff5cbegin\u2581of\u2581sentence\uff5c>", "<\uff5cend\u2581of\u2581sentence\uff5c>"),  # DeepSeek
    *("<|message_user|>", "<|message_model|>", "<|end_message|>"),
    *("<|startoftext|>", "<|endoftext|>", "<|end_of_turn|>", "<|endofturn|>"),
}
# These are common words, and show a format only together.
_PUBLISHED_TOGETHER = (
    {"<|start|>", "<|message|>", "<|end|>"},  # Harmony
    {"<|user|>", "<|assistant|>", "<|end|>"},  # Phi
)


class _Form(NamedTuple):
    """What the template puts before a question, between it and the answer, and after that."""

    opening: str = ""
    middle: str = ""
    ending: str = ""


class TemplateMarkers(SampleCheck):
    name = "The check that the chat template fits"
    codes = defaults("template_mismatch")

    def on_sample(self, run: Run, documents: list[Document]) -> Iterator[Incident]:
        if (tokenizer := run.tokenizer) is None:
            return
        sample, form = conversations(run.trainer, run.templated), _form(run)
        texts = [each.text for each in sample]
        texts = texts or [decode(each.ids[:_TOKENS].tolist(), tokenizer) for each in documents[:_DOCUMENTS]]
        said = "\n".join(text_of(message) for each in sample for message in each.messages)
        yield from _foreign_markers(tokenizer, texts, said, form)
        yield from _applied_twice(texts, form, tokenizer.bos_token or "")
        if learns_tokens(run.trainer):
            yield from _other_prompt(
                run, sample, [decode(each.learnt[:_TOKENS].tolist(), tokenizer) for each in documents[:4]]
            )


def _form(run: Run) -> _Form:
    probe = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
    with suppress(Exception):  # there is no template, or it rejects these turns
        opening, rest = chat.render(run.trainer, probe, {}).rsplit(_QUESTION, 1)
        return _Form(opening, *rest.rsplit(_ANSWER, 1))
    return _Form()


def _foreign_markers(tokenizer: Any, texts: list[str], said: str, form: _Form) -> Iterator[Incident]:
    def tokens(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    def is_token(marker: str) -> bool:
        return marker == tokenizer.unk_token or tokenizer.convert_tokens_to_ids(marker) not in (None, unknown)

    unknown = tokenizer.unk_token_id
    counts = Counter(marker for text in texts for marker in dict.fromkeys(_TAG.findall(text)))
    usual = [each for each, count in counts.items() if 2 * count > len(texts) and each not in said]
    # A tag may be meant as text, but not the one that is to end an answer.
    ends_with_a_token = not (tokenizer.added_tokens_decoder.keys() - {unknown}).isdisjoint(tokens(form.ending))
    ending = [each for each in usual if each in form.ending and not ends_with_a_token and not is_token(each)]
    strangers = [each for each in usual if not is_token(each)]
    published = _PUBLISHED.union(*(each for each in _PUBLISHED_TOGETHER if each <= set(usual)))
    of_template = [each for each in strangers if _BARRED.fullmatch(each) and each in "".join(form)]
    unreadable = [each for each in of_template if unknown in tokens(each)]
    foreign = [each for each in strangers if each in published and not _ROLE.fullmatch(each)]
    faulty = ending + foreign + unreadable
    markers = list(dict.fromkeys(faulty + [each for each in of_template if not _ROLE.fullmatch(each)]))
    if not markers:
        return
    is_as_published = chat.came_with(tokenizer) and not ending and markers[0] in of_template
    pieces = tokenizer.convert_ids_to_tokens(tokens(markers[0]))
    yield finding(  # each marker is a published format's or the template's, so none is text from the dataset
        "template_mismatch",
        f"the training text has markers that are no tokens of this tokenizer: {listed([*map(repr, markers)])}. "
        f"The first is read as {' '.join(map(repr, pieces))}, which cannot begin or end a turn as one token does.\n"
        "If the format belongs to another model, use this model's own template. Or add the markers with "
        "tokenizer.add_special_tokens, resize the embeddings and train them.",
        severity="warning" if faulty and not is_as_published else "info",
        cause="markers",
        markers=markers,
    )


def _applied_twice(texts: list[str], form: _Form, bos: str) -> Iterator[Incident]:
    """A turn then begins with the template's own opening."""

    def squeezed(text: str) -> str:
        return re.sub(r"\s", "", text.replace(bos, ""))

    opening, middle, ending = map(squeezed, form)
    nested = [header[-_EDGE:] + opening[:_EDGE] for header in (opening, middle) if header and opening]
    nested = [each for each in nested if each not in opening and each not in middle + ending]
    twice = [text for text in texts if any(each in squeezed(text) for each in nested)]
    if 2 * len(twice) > len(texts):
        yield finding(
            "template_mismatch",
            f"the chat template is applied twice in {len(twice)} of {len(texts)} sampled rows, so each holds a "
            f"conversation inside a turn: {quoted(twice[0], 400)}\nPut plain text in the messages, or pass the text "
            "that is already formatted in a column named text.",
            cause="twice",
            share=len(twice) / len(texts),
        )


def _other_prompt(run: Run, sample: list[Rendered], learnt: list[str]) -> Iterator[Incident]:
    """A prompt may go on to open or to skip the reasoning, and an answer may begin with that."""
    differing, answered = [], [each for each in sample if each.messages[-1]["role"] == "assistant"]
    for each in answered:
        with suppress(Exception):
            history, prompt = (chat.render(run.trainer, each.messages[:-1], each.row, cue) for cue in (False, True))
            trained = chat.render(
                run.trainer, [*each.messages[:-1], each.messages[-1] | {"content": _ANSWER}], each.row
            )
            # The template may render earlier turns in two ways, so only what follows the last one is compared.
            question = text_of(each.messages[-2]).strip()[-_EDGE:]
            cue = prompt.rsplit(question, 1)[1]
            header = trained.rsplit(_ANSWER, 1)[0].rsplit(question, 1)[1]
            shared = len(list(takewhile(bool, map(eq, cue, header))))
            if shared == len(cue):
                # Without any cue, the model must have learnt to write the header itself.
                is_learnt = not learnt or any(header[shared:].strip() in text for text in learnt)
                wrong = prompt == history and not is_learnt and not _REASONING.search(header)
            else:
                wrong = not _REASONING.search(cue) and question + cue not in each.text
            differing += [(cue, header)] * bool(wrong)
    if 2 * len(differing) > len(answered):
        cue, header = differing[0]
        yield finding(
            "template_mismatch",
            f"in training, the chat template puts {quoted(header)} between a question and its answer,\nbut a prompt "
            f"ends with {quoted(cue)}. The model will be asked in a form that it has never seen.\nMake the template's "
            "add_generation_prompt branch write what it writes before an assistant's turn.",
            cause="generation_prompt",
            in_training=header,
            in_prompts=cue,
        )
