"""Checks that the training text has the form in which the model will be prompted.

It looks for the markers of a published format that are no tokens of this tokenizer, for a conversation inside a turn,
and for a generation prompt that is not what precedes the answers. That prompt may open or skip the reasoning. A user's
own separators in plain text draw nothing.
"""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from ...data.rendering import decode
from ...data.sample import Document, Rendered, conversations, learns_tokens, text_of, without_spaces
from ...incidents import Incident, defaults
from ...runtime.text import listed, quoted
from ...upstream.trl import chat
from ..base import Run
from ..extra_hooks import SampleCheck

# Texts that no template holds by itself, so that they can be found in what it renders.
_QUESTION = "4826"
_ANSWER = "7391"
_BARRED = re.compile(r"<[|\uff5c][^<>\s]{1,40}[|\uff5c]>")  # such as <|end|>
_TAG = re.compile(r"<[^<>\s]{1,40}>")
_ROLE = re.compile(r"<.(system|user|assistant|prompter|human|bot|model).>", re.IGNORECASE)  # Zephyr's are plain text
_REASONING = re.compile(r"think|thought|reason|channel", re.IGNORECASE)
_EDGE = 12  # characters by which the start and the end of a header are recognised
_DOCUMENTS = 32
_ANSWERS = 4
_TOKENS = 2048  # of each document or answer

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
    """Finds markers that are no tokens, a template that is applied twice, and a prompt unlike the training text."""

    name = "The check that the chat template fits"
    codes = defaults("template_mismatch")

    def on_sample(self, run: Run, documents: list[Document]) -> Iterator[Incident]:
        tokenizer = run.tokenizer
        if tokenizer is None:
            return
        sample = conversations(run.trainer, run.templated)
        form = _form(run)
        texts = [conversation.text for conversation in sample]
        if not texts:
            texts = [decode(document.ids[:_TOKENS].tolist(), tokenizer) for document in documents[:_DOCUMENTS]]
        said = "\n".join(text_of(message) for conversation in sample for message in conversation.messages)
        yield from _foreign_markers(run, texts, said, form)
        yield from _applied_twice(run, texts, form, tokenizer.bos_token or "")
        if learns_tokens(run.trainer):
            learnt = [decode(document.learnt[:_TOKENS].tolist(), tokenizer) for document in documents[:_ANSWERS]]
            yield from _prompt_differs(run, sample, learnt)


def _form(run: Run) -> _Form:
    probe = [{"role": "user", "content": _QUESTION}, {"role": "assistant", "content": _ANSWER}]
    with suppress(Exception):  # there is no template, or it rejects these turns
        opening, rest = chat.render(run.trainer, probe, {}).rsplit(_QUESTION, 1)
        return _Form(opening, *rest.rsplit(_ANSWER, 1))
    return _Form()


def _foreign_markers(run: Run, texts: list[str], said: str, form: _Form) -> Iterator[Incident]:
    """Finds tags in most `texts` that the tokenizer breaks into pieces. Those that the turns `said` are content."""
    tokenizer: Any = run.tokenizer
    unknown = tokenizer.unk_token_id

    def tokens(text: str) -> list[int]:
        return list(tokenizer.encode(text, add_special_tokens=False))

    def is_token(marker: str) -> bool:
        return marker == tokenizer.unk_token or tokenizer.convert_tokens_to_ids(marker) not in (None, unknown)

    counts = Counter(marker for text in texts for marker in dict.fromkeys(_TAG.findall(text)))
    usual = [tag for tag, count in counts.items() if 2 * count > len(texts) and tag not in said]
    # A tag may be meant as text, but not the one that is to end an answer.
    ends_with_a_token = not (tokenizer.added_tokens_decoder.keys() - {unknown}).isdisjoint(tokens(form.ending))
    ending = [tag for tag in usual if tag in form.ending and not ends_with_a_token and not is_token(tag)]
    not_tokens = [tag for tag in usual if not is_token(tag)]
    published = _PUBLISHED.union(*(group for group in _PUBLISHED_TOGETHER if group <= set(usual)))
    of_template = [tag for tag in not_tokens if _BARRED.fullmatch(tag) and tag in "".join(form)]
    unreadable = [tag for tag in of_template if unknown in tokens(tag)]
    foreign = [tag for tag in not_tokens if tag in published and not _ROLE.fullmatch(tag)]
    faulty = ending + foreign + unreadable
    markers = list(dict.fromkeys(faulty + [tag for tag in of_template if not _ROLE.fullmatch(tag)]))
    if not markers:
        return
    is_as_published = chat.has_published_template(tokenizer) and not ending and markers[0] in of_template
    pieces = tokenizer.convert_ids_to_tokens(tokens(markers[0]))
    found = run.finding(  # each marker is a published format's or the template's, so none is text from the dataset
        "template_mismatch",
        f"the training text has markers that are no tokens of this tokenizer: {listed([*map(repr, markers)])}. "
        f"The first is read as {' '.join(map(repr, pieces))}, which cannot begin or end a turn as one token does.\n"
        "If the format belongs to another model, use this model's own template. Or add the markers with "
        "tokenizer.add_special_tokens, resize the embeddings, train them, and set tokenizer.eos_token to the one that "
        "ends a reply.",
        cause="markers",
        markers=markers,
    )
    yield found if faulty and not is_as_published else found.with_severity("info")


def _applied_twice(run: Run, texts: list[str], form: _Form, bos: str) -> Iterator[Incident]:
    """Finds texts in which a turn begins with the template's own opening."""

    def squeezed(text: str) -> str:
        return without_spaces(text.replace(bos, ""))

    opening, middle, ending = map(squeezed, form)
    signs = [header[-_EDGE:] + opening[:_EDGE] for header in (opening, middle) if header and opening]
    signs = [sign for sign in signs if sign not in opening and sign not in middle + ending]
    twice = [text for text in texts if any(sign in squeezed(text) for sign in signs)]
    if 2 * len(twice) > len(texts):
        yield run.finding(
            "template_mismatch",
            f"the chat template is applied twice in {len(twice)} of {len(texts)} sampled rows, so each holds a "
            f"conversation inside a turn: {quoted(twice[0], 400)}\nPut plain text in the messages, or pass the text "
            "that is already formatted in a column named text.",
            cause="twice",
            share=len(twice) / len(texts),
        )


def _prompt_differs(run: Run, sample: list[Rendered], learnt: list[str]) -> Iterator[Incident]:
    """Finds a generation prompt that is not what stands before an answer in training."""
    answered = [conversation for conversation in sample if conversation.messages[-1]["role"] == "assistant"]
    differing = []
    for conversation in answered:
        with suppress(Exception):  # the template may reject a changed conversation, or leave the question out
            if pair := _differing_cue_and_header(run, conversation, learnt):
                differing.append(pair)
    if 2 * len(differing) > len(answered):
        cue, header = differing[0]
        yield run.finding(
            "template_mismatch",
            f"in training, the chat template puts {quoted(header)} between a question and its answer,\nbut a prompt "
            f"ends with {quoted(cue)}. The model will be asked in a form that it has never seen.\nMake the template's "
            "add_generation_prompt branch write what it writes before an assistant's turn.",
            cause="generation_prompt",
            in_training=header,
            in_prompts=cue,
        )


def _differing_cue_and_header(run: Run, conversation: Rendered, learnt: list[str]) -> tuple[str, str] | None:
    """What follows the last question in a prompt (the cue) and in training (the header); `None` if they fit.

    A prompt may go on to open or to skip the reasoning, and an answer may begin with that.
    """
    *earlier, answer = conversation.messages
    history = chat.render(run.trainer, earlier, conversation.row)
    prompt = chat.render(run.trainer, earlier, conversation.row, as_prompt=True)
    trained = chat.render(run.trainer, [*earlier, answer | {"content": _ANSWER}], conversation.row)
    # The template may render earlier turns in two ways, so only what follows the last one is compared.
    question = text_of(earlier[-1]).strip()[-_EDGE:]
    cue = prompt.rsplit(question, 1)[1]
    header = trained.rsplit(_ANSWER, 1)[0].rsplit(question, 1)[1]
    if header.startswith(cue):
        # Without any cue, the model must have learnt to write the header itself.
        rest = header.removeprefix(cue).strip()
        is_learnt = not learnt or any(rest in text for text in learnt)
        differs = prompt == history and not is_learnt and not _REASONING.search(header)
    else:
        differs = not _REASONING.search(cue) and question + cue not in conversation.text
    if not differs:
        return None
    return (cue, header)
