"""How TRL's trainers read a row: which columns hold a conversation or an answer, and how the template is applied."""

import copy
import json
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from datasets import Dataset

from .. import unsloth, user_code
from ..kinds import Trainer, is_reward_model, is_rl, is_sft
from ..transformers.seams import Kwargs
from ..versions import at_least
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
    """Finds that dataset among the constructor's arguments.

    There is none where a script formats or prepares the rows itself, since it may not use the template.
    """
    is_trl_trainer = any(cls.__module__.startswith("trl.") for cls in type(trainer).__mro__)
    skips_preparation = (getattr(trainer.args, "dataset_kwargs", None) or {}).get("skip_prepare_dataset")
    prepares_itself = named.get("formatting_func") or user_code.overrides(trainer, "_prepare_dataset")
    if not is_trl_trainer or skips_preparation or prepares_itself:
        return TemplatedDataset()
    return TemplatedDataset(dataset=named.get("train_dataset"), prepared=trainer.train_dataset)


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
    prompt = next((row[name] for name in PROMPTS if name in row), None)
    answer = next((row[name] for name in _ANSWERS if name in row), None)
    if answer is None:
        return None
    return (prompt or [], answer)


def conversation(row: Row) -> list[Message]:
    """The messages of a row, in any of TRL's forms. Empty if it holds plain text."""
    prompt = _messages(row, "prompt")
    answer = _messages(row, "completion") or _messages(row, "chosen")
    repeats_prompt = answer[: len(prompt)] == prompt
    found = answer if repeats_prompt else prompt + answer
    found = found or _messages(row, "messages") or _messages(row, "conversations")
    if not all("role" in message for message in found):
        return []
    return found


def _messages(row: Row, column: str) -> list[Message]:
    turns = row.get(column)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        return []
    return [{_SHAREGPT.get(key, key): value for key, value in turn.items() if value is not None} for turn in turns]


def drops_nulls(trainer: Trainer) -> bool:
    """Whether TRL takes every `None` out of a row before it applies the template, as some old trainers do."""
    if unsloth.has_rewritten(trainer):
        return False
    preparers = (cls for cls in type(trainer).__mro__ if "_prepare_dataset" in vars(cls))
    modules = (cls.__module__ for cls in preparers if cls.__module__.startswith("trl."))
    return any("remove_none_values" in vars(sys.modules[module]) for module in modules)


def reads_tools_column(trainer: Trainer) -> bool:
    """Whether the template gets each row's `tools`. Other trainers take the tools as an argument."""
    return is_sft(trainer) or is_reward_model(trainer) or (not is_rl(trainer) and at_least("trl", "1.0"))


def has_template(trainer: Trainer) -> bool:
    """Whether the trainer or its tokenizer has a chat template."""
    return bool(getattr(trainer, "chat_template", None) or getattr(trainer.processing_class, "chat_template", None))


def render(trainer: Trainer, messages: list[Message], row: Row, as_prompt: bool = False) -> str:
    """`messages` as the trainer renders them for this row. A template may raise for what it was not written for."""
    owner = trainer.processing_class
    messages = copy.deepcopy(messages)
    if hasattr(owner, "tokenizer"):  # a processor takes its text in parts
        for message in messages:
            if isinstance(message.get("content"), str):
                message["content"] = [{"type": "text", "text": message["content"]}]
    tools = row.get("tools")
    if isinstance(tools, str):
        tools = json.loads(tools)
    settings = {"chat_template": getattr(trainer, "chat_template", None), "tools": tools or None}
    if is_rl(trainer):
        settings.update(getattr(trainer, "chat_template_kwargs", None) or {})
    settings.update(row.get("chat_template_kwargs") or {})
    return str(owner.apply_chat_template(messages, tokenize=False, add_generation_prompt=as_prompt, **settings))


def has_published_template(tokenizer: Any) -> bool:
    """Whether the tokenizer still has the template with which it was published."""
    return bool(tokenizer.chat_template) and tokenizer.init_kwargs.get("chat_template") == tokenizer.chat_template
