"""How TRL's trainers read a row: which columns hold a conversation or an answer, and how the template is applied."""

import copy
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from datasets import Dataset

from .. import user_code
from ..kinds import Trainer, is_rl
from ..transformers.seams import Kwargs
from .preferences import ANSWERS, PROMPTS

Message = dict[str, Any]
Row = dict[str, Any]

_ANSWERS = [names[0] for names in ANSWERS]
TOKEN_COLUMNS = (*PROMPTS, *_ANSWERS)
CHAT_COLUMNS = ("messages", "conversations", "prompt", "completion", "chosen", "tools", "chat_template_kwargs")
_SHAREGPT = {"from": "role", "value": "content"}  # TRL renames these keys, and leaves roles such as "gpt" as they are


@dataclass
class TemplatedDataset:
    """The dataset to whose rows TRL applies the chat template, and what the trainer has in its place."""

    dataset: Any = None
    prepared: Any = None


def templated_dataset(trainer: Trainer, named: Kwargs) -> TemplatedDataset:
    """From the constructor's arguments. A script that formats or prepares the rows itself may not use the template."""
    is_trls = any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__)
    as_it_is = (getattr(trainer.args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset")
    if not is_trls or as_it_is or named.get("formatting_func") or user_code.overrides(trainer, "_prepare_dataset"):
        return TemplatedDataset()
    return TemplatedDataset(named.get("train_dataset"), trainer.train_dataset)


def read(dataset: Any, numbers: list[int], columns: Iterable[str]) -> list[Row]:
    """These rows of a stored dataset. No other column is decoded, since it may hold images."""
    if not isinstance(dataset, Dataset):
        rows = (dataset[number] for number in numbers)
        return [{name: row[name] for name in columns if name in row} for row in rows if isinstance(row, Mapping)]
    if not (present := [name for name in columns if name in dataset.column_names]):
        return []
    cells = dataset.with_format(None, columns=present)[numbers]
    return [dict(zip(cells, values, strict=True)) for values in zip(*cells.values(), strict=True)]


def prompt_and_answer(row: Row) -> tuple[list[int], list[int]] | None:
    """The tokens of a prepared row of DPO or KTO."""
    prompt, answer = (next((row[name] for name in names if name in row), None) for names in (PROMPTS, _ANSWERS))
    return None if answer is None else (prompt or [], answer)


def conversation(row: Row) -> list[Message]:
    """The messages of a row, in any of TRL's forms. Empty if it holds plain text."""

    def messages(name: str) -> list[Message]:
        cell = row.get(name)
        turns = cell if isinstance(cell, list) and all(isinstance(each, dict) for each in cell) else []
        return [{_SHAREGPT.get(key, key): value for key, value in each.items() if value is not None} for each in turns]

    prompt, answer = messages("prompt"), messages("completion") or messages("chosen")
    found = prompt * (answer[: len(prompt)] != prompt) + answer or messages("messages") or messages("conversations")
    return found if all("role" in each for each in found) else []


def has_template(trainer: Trainer) -> bool:
    return bool(getattr(trainer, "chat_template", None) or getattr(trainer.processing_class, "chat_template", None))


def render(trainer: Trainer, messages: list[Message], row: Row, as_prompt: bool = False) -> str:
    """`messages` as the trainer renders them for this row. A template may raise for what it was not written for."""
    owner, tools, messages = trainer.processing_class, row.get("tools"), copy.deepcopy(messages)
    for each in messages if hasattr(owner, "tokenizer") else ():  # a processor takes its text in parts
        if isinstance(each.get("content"), str):
            each["content"] = [{"type": "text", "text": each["content"]}]
    settings = {
        "chat_template": getattr(trainer, "chat_template", None),
        "tools": (json.loads(tools) if isinstance(tools, str) else tools) or None,
        **(getattr(trainer, "chat_template_kwargs", None) or {} if is_rl(trainer) else {}),
        **(row.get("chat_template_kwargs") or {}),
    }
    return str(owner.apply_chat_template(messages, tokenize=False, add_generation_prompt=as_prompt, **settings))


def came_with(tokenizer: Any) -> bool:
    """Whether the tokenizer still has the template with which it was published."""
    return bool(tokenizer.chat_template) and tokenizer.init_kwargs.get("chat_template") == tokenizer.chat_template
