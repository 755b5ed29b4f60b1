"""Has a model reply to prompts as its user would, but greedily, and within a limit on time, length and memory."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np
import torch

from ..data.questions import Question
from ..data.sample import Document
from ..data.table import IGNORED, Array
from ..messages.check_skipped import CannotCheck
from ..upstream.kinds import Trainer, tokenizer_of
from ..upstream.transformers import generation, language_model, pretrained
from .forward import Forward
from .scoring import answered, head_only_at, log_probabilities, longest_row, token_losses

_MOST_PROMPTS = 4  # in one batch
_LONGEST_ROW = 2048  # tokens
_FEWEST_NEW_TOKENS = 16
# The pass over the prompts cannot be interrupted, so a batch has at most this many of their tokens, or one prompt.
_PROMPT_TOKENS_ON_CPU = 256
_PROMPT_TOKENS = 4096
_NEGLIGIBLE_CACHE = 2**18  # numbers, which is less than the block that a GPU allocates at once
_FEWEST_REPEATS = 4
_SHORTEST_LOOP = 12  # tokens, with all its repeats


class Written(NamedTuple):
    """The tokens of a reply, without its stop token, and whether the model ended it."""

    tokens: list[int]
    stopped: bool


def stop_tokens(model: Any) -> list[int]:
    """The tokens at which the model's generation config stops."""
    return pretrained.token_ids(language_model.base_model(model).generation_config.eos_token_id)


def askable(model: Any, questions: Sequence[Question]) -> list[Question]:
    """Those that leave room for a reply. On a GPU, a token or a position out of range would end the process."""
    size = language_model.vocabulary(model)
    if size is None:
        raise CannotCheck("the size of the model's vocabulary is not known")
    longest = _positions(model) - _FEWEST_NEW_TOKENS
    fitting = (each for each in questions if len(each.prompt) <= longest)
    return [each for each in fitting if all(0 <= token < size for token in (*each.prompt, *each.answer))]


def one_batch(trainer: Trainer, questions: Sequence[Question], new_tokens: int) -> list[Question]:
    """The first few questions, as many as need less memory than a training step."""
    is_cpu = trainer.args.device.type == "cpu"
    most_prompt_tokens = _PROMPT_TOKENS_ON_CPU if is_cpu else _PROMPT_TOKENS
    room = _tokens_that_fit(trainer, questions)
    for count in range(min(_MOST_PROMPTS, len(questions)), 1, -1):
        width = max(len(each.prompt) for each in questions[:count])
        if count * width <= most_prompt_tokens and count * (width + new_tokens) <= room:
            return list(questions[:count])
    return list(questions[:1])


def _tokens_that_fit(trainer: Trainer, questions: Sequence[Question]) -> float:
    """How many tokens a key-value cache may hold in the memory that even a step with checkpointing needs."""
    model = trainer.model
    cached = generation.cached_numbers(model)
    row = max(len(each.prompt) + len(each.answer) for each in questions)
    logits = 2 * (language_model.vocabulary(model) or 0)  # with their gradient
    activations = trainer.args.per_device_train_batch_size * row * (cached / 2 + logits)
    gradients = sum(weight.numel() for weight in model.parameters() if weight.requires_grad)
    return float(max(activations + gradients, _NEGLIGIBLE_CACHE)) / cached


def _positions(model: Any) -> int:
    return int(min(longest_row(model), _LONGEST_ROW)) - generation.virtual_tokens(model)


def write(
    trainer: Trainer, forward: Forward, questions: Sequence[Question], *, new_tokens: int, seconds: float
) -> list[Written]:
    """The model's replies to one batch of questions."""
    model = forward.model
    if generation.has_own_generate(model):
        raise CannotCheck("it would run the script's own generate")
    stops = stop_tokens(model)
    pad = next(iter(stops), 0)
    is_seq2seq = language_model.is_seq2seq(model)
    inputs = _padded([each.prompt for each in questions], on_the_left=not is_seq2seq)
    width = inputs["input_ids"].shape[1]
    strings = generation.stop_strings(model)
    tokenizer: Any = tokenizer_of(trainer)
    with generation.greedy_settings(model) as settings, head_only_at(model, [-1]):
        settings["max_new_tokens"] = min(new_tokens, _positions(model) - width)
        settings["max_time"] = seconds
        settings["pad_token_id"] = pad
        if strings:
            settings["tokenizer"] = tokenizer
        rows = forward.generated(inputs | settings).tolist()
    replies = []
    for row in rows:
        new = row[1:] if is_seq2seq else row[width:]  # a decoder begins with its start token
        tokens = list(takewhile(lambda token: token not in stops, new))
        stopped = len(tokens) < len(new) or any(string in tokenizer.decode(tokens) for string in strings)
        replies.append(Written(tokens=tokens, stopped=stopped))
    return replies


def _padded(prompts: Sequence[Array], on_the_left: bool) -> dict[str, Any]:
    """Each prompt is padded with its own first token, so that a penalty on repetition meets no other tokens."""
    width = max(map(len, prompts))
    ids = torch.tensor([[int(prompt[0])] * width for prompt in prompts])
    mask = torch.zeros_like(ids)
    for row, prompt in enumerate(prompts):
        places = slice(width - len(prompt), width) if on_the_left else slice(len(prompt))
        ids[row, places] = torch.tensor(prompt.tolist())
        mask[row, places] = 1
    return {"input_ids": ids, "attention_mask": mask}


def loops(tokens: Sequence[int]) -> bool:
    """Whether the second half of these tokens, or more, is one phrase over and over."""
    length = max(len(tokens) // 2, _SHORTEST_LOOP)
    if len(tokens) < length:
        return False
    tail = tokens[-length:]
    return any(tail[period:] == tail[:-period] for period in range(1, length // _FEWEST_REPEATS + 1))


def can_be_scored(model: Any, question: Question) -> bool:
    """Whether the model has positions for the prompt with its whole answer."""
    return len(question.prompt) + len(question.answer) < _positions(model)


def stop_probability(forward: Forward, question: Question) -> float:
    """How likely the model is to stop once it has been given the whole of the wanted answer."""
    stops = stop_tokens(forward.model)
    row = answered(forward.model, question.prompt, np.append(question.answer, stops[0]))
    labels = row.labels.copy()
    if language_model.is_seq2seq(forward.model):
        inputs = {"input_ids": torch.tensor([row.ids.tolist()]), "labels": torch.tensor([labels.tolist()])}
        scores = forward.output(inputs)["logits"][0, -1].float().log_softmax(-1)
    else:
        labels[:-1] = IGNORED
        scores = log_probabilities(forward, Document(ids=row.ids, labels=labels))[0]
    return float(scores[stops].exp().sum())


def answer_losses(forward: Forward, question: Question) -> list[float]:
    """The loss of each of the first tokens of the wanted answer."""
    return token_losses(forward, answered(forward.model, question.prompt, question.answer))
