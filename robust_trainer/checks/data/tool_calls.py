"""Checks that tool calls and their schemas hold only their own parameters.

Arrow gives all the dicts of a column the same keys, and fills in `None`. A chat template then writes those out.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from datasets import Dataset

from ...data.sample import Rendered, conversations
from ...incidents import Incident, defaults
from ...runtime.text import quoted
from ...upstream.kinds import is_rl
from ...upstream.trl import chat
from ..base import Check, Run

_IMPORT = "from trl.trainer.utils import remove_none_values"
_REBUILD = 'dataset = Dataset.from_list(remove_none_values(dataset.to_list()), on_mixed_types="use_json")'


class _Use(NamedTuple):
    """A call or a schema of the `tool` of this name, with its arguments or properties as `parameters`."""

    tool: str
    parameters: dict[str, Any]


class ToolCalls(Check):
    """Looks in a sample of the conversations for parameters that are null because another tool has them."""

    name = "The check of the tool calls"
    codes = defaults("tool_calls_padded")

    def before_training(self, run: Run) -> Iterator[Incident]:
        trainer = run.trainer
        is_templated = run.templated is not None
        dataset = run.templated if is_templated else trainer.train_dataset
        if not isinstance(dataset, Dataset) or (is_templated and chat.drops_nulls(trainer)):
            return
        sample = conversations(trainer, run.templated)
        reads_tools = not is_templated or chat.reads_tools_column(trainer)
        borrowed = _borrowed([use for each in sample for use in _calls(each)])
        if reads_tools:
            borrowed += _borrowed([use for each in sample for use in _schemas(each)])
        if not borrowed:
            return
        affected = sum(_shows_nulls(run, each, reads_tools) for each in sample)
        if not affected:
            return
        tool, parameter = borrowed[0]
        remedy = "Apply the template to remove_none_values(row), and not to the row itself."
        if is_templated:
            remedy = f"Store them as JSON: {_REBUILD}"
        yield run.finding(
            "tool_calls_padded",
            f"in {affected} of {len(sample)} sampled conversations, the tools have the other tools' parameters as "
            "null, because Arrow gives all the dicts of a column the same keys. The model is trained on those nulls.\n"
            f"For example: {quoted(f'{tool}({parameter}=None)')}\n{remedy} ({_IMPORT})",
            share=affected / len(sample),
        )


def _calls(conversation: Rendered) -> Iterator[_Use]:
    for message in conversation.messages:
        for function in _functions(message.get("tool_calls")):
            if isinstance(function.get("arguments"), dict):
                yield _Use(tool=str(function.get("name")), parameters=function["arguments"])


def _schemas(conversation: Rendered) -> Iterator[_Use]:
    for function in _functions(conversation.row.get("tools")):
        schema = function.get("parameters")
        if isinstance(schema, dict) and isinstance(schema.get("properties"), dict):
            yield _Use(tool=str(function.get("name")), parameters=schema["properties"])


def _functions(entries: Any) -> list[dict[str, Any]]:
    """The functions in a list of calls or schemas, whether or not each is wrapped in a `function` key."""
    if not isinstance(entries, list):
        return []
    functions = [entry.get("function") or entry for entry in entries if isinstance(entry, dict)]
    return [function for function in functions if isinstance(function, dict)]


def _borrowed(uses: list[_Use]) -> list[tuple[str, str]]:
    """Each tool with a parameter that it never sets and another tool does. A null that a user wrote is its tool's."""
    if len({frozenset(use.parameters) for use in uses}) != 1:  # then Arrow has not made them alike
        return []
    own: dict[str, set[str]] = {use.tool: set() for use in uses}
    for use in uses:
        own[use.tool] |= {name for name, value in use.parameters.items() if value is not None}
    of_any = set().union(*own.values())
    return [(tool, name) for tool, names in own.items() for name in sorted(of_any - names)]


def _shows_nulls(run: Run, conversation: Rendered, reads_tools: bool) -> bool:
    """Whether the template's text changes when the nulls are taken out."""
    row = conversation.row
    if reads_tools:
        row = row | {"tools": _without_nulls(row.get("tools"))}
    with suppress(Exception):  # the template may insist on a key
        messages = _without_nulls(conversation.messages)
        return chat.render(run.trainer, messages, row, as_prompt=is_rl(run.trainer)) != conversation.text
    return False


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return [_without_nulls(each) for each in value]
    return value
