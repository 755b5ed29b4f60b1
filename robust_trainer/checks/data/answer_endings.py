"""Checks that the model is taught to stop: that its answers end with a stop token, and that this has a label."""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ...data.batches import rows_of, targets_of
from ...data.endings import Endings
from ...data.expectations import expectations
from ...data.rendering import decode
from ...data.sample import Rendered, conversations, text_of
from ...data.special_tokens import special_tokens
from ...incidents import Incident, defaults
from ...upstream import unsloth
from ...upstream.transformers import language_model, masking, pretrained
from ...upstream.trl import chat
from ..base import Run
from ..batch_check import BatchCheck

_FEWEST_WITHOUT_END = 3  # documents
_TAIL = 64  # letters of a reply, which may hold its own ending
# Texts that no template holds by itself. They are put at the end of each turn, to find it in what is rendered.
_AFTER_REPLY = "73918264"
_AFTER_OTHER = "48261937"
_FOLLOWS_REPLY = re.compile(rf"{_AFTER_REPLY}(.*?)(?={_AFTER_REPLY}|{_AFTER_OTHER}|\Z)", re.DOTALL)


class AnswerEndings(BatchCheck):
    """Reads the conversations, which show where a reply ends under any packing, and then the first batches."""

    name = "The check that the answers end"
    codes = defaults("eos_not_supervised")

    def begin(self, run: Run) -> bool:
        self._expected = expectations(run.trainer)
        if self._expected.target not in ("next token", "sequence"):
            return False
        self._tokens = special_tokens(run.tokenizer, run.model)
        self._endings = Endings(tokens=self._tokens, max_length=unsloth.length_limit(run.args))
        return True

    def before_training(self, run: Run) -> Iterator[Incident]:
        super().before_training(run)
        if not self.follows_steps or not self._trains_on_template(run):
            return
        sample = [each for each in conversations(run.trainer, run.templated) if "input_ids" not in each.row]
        answered = [each for each in sample if each.messages[-1]["role"] == "assistant"]
        if answered and not any(self._ends_a_reply(run, each) for each in answered):
            self.follows_steps = False
            yield run.finding(
                "eos_not_supervised",
                f"the chat template ends no reply with a stop token, in {len(answered)} sampled conversations, so the "
                "model will not learn to stop.\nMake tokenizer.chat_template write {{ eos_token }} after each "
                f"assistant's message.{self._pad_remedy(run)}",
                cause="template",
                documents=len(answered),
                masked=0,
                absent=len(answered),
            )

    def _trains_on_template(self, run: Run) -> bool:
        """Whether what the template renders goes to the model as it is, and only a token can stop the model."""
        if run.templated is None or self._expected.collation is None or self._tokens.eos is None:
            return False
        stops_at_tokens = pretrained.stop_tokens(run.trainer, aligned=False) is not None
        return stops_at_tokens and not unsloth.text_column(run.trainer, run.templated)

    def _ends_a_reply(self, run: Run, conversation: Rendered) -> bool:
        """Whether a stop token follows any reply, or a marker the last one. `StopToken` judges such a marker."""
        tokens = self._tokens
        marked = []
        said = []
        for message in conversation.messages:
            is_reply = message["role"] == "assistant"
            text = text_of({"content": message.get("content", "")})
            marked.append(message | {"content": text + (_AFTER_REPLY if is_reply else _AFTER_OTHER)})
            if is_reply:
                said.append(text[-_TAIL:])
        with suppress(Exception):  # the template may reject a changed conversation, or leave the replies out
            following = _FOLLOWS_REPLY.findall(chat.render(run.trainer, marked, conversation.row))
            endings = [tokens.tokenizer.encode(text, add_special_tokens=False) for text in (*said, *following)]
            last = endings[len(said) - 1][-1:] + endings[len(said) :][-1]
            return any(not tokens.stops.isdisjoint(ids) for ids in endings) or not tokens.markers.isdisjoint(last)
        return True

    def read(self, run: Run, batch: Any) -> None:
        if self._expected.causal:
            for row in rows_of(batch) or ():
                for ids, labels in row.documents():
                    if not (ids == self._tokens.pad).all():
                        self._endings.add(ids, labels)
        elif (targets := targets_of(batch)) is not None:
            for target in targets:
                self._endings.add(target, target, is_target=True)

    def conclude(self, run: Run) -> Iterator[Incident]:
        endings = self._endings
        masked = endings.masked
        absent = 0
        stop = self._stop_token(run)
        if stop is not None:
            absent = endings.absent()
        if endings.learnt or 2 * (masked + absent) <= endings.documents:
            return
        if not masked and absent < _FEWEST_WITHOUT_END:
            return
        if self._ends_in_another_way(run):
            return
        if masked:
            remedy = self._remedy_for_mask(run)
        else:
            remedy = (
                f"The answers do not end with {self._tokens.name(stop)}: append it to each, and leave room for it "
                f"where you truncate.{self._pad_remedy(run)}"
            )
        yield run.finding(
            "eos_not_supervised",
            f"none of the first {endings.documents} documents has a label for the end-of-sequence token, so the model "
            f"will not learn to stop.\n{remedy}",
            documents=endings.documents,
            masked=masked,
            absent=absent,
        )

    def _stop_token(self, run: Run) -> int | None:
        """The token that should end an answer. The configuration of a model that is new may hold mere defaults."""
        if self._tokens.eos is not None or self._expected.causal:
            return self._tokens.eos
        if not language_model.base_model(run.model).config.name_or_path:
            return None
        return min(self._tokens.stops, default=None)

    def _ends_in_another_way(self, run: Run) -> bool:
        """Whether generation stops at a text, or the masked token only trails the template's own visible ending."""
        config = getattr(language_model.base_model(run.model), "generation_config", None)
        if getattr(config, "stop_strings", None):
            return True
        endings = self._endings.last_tokens & self._tokens.turn_endings()
        return bool(self._endings.masked) and any(decode([token], run.tokenizer).strip() for token in endings)

    def _remedy_for_mask(self, run: Run) -> str:
        extend = "It is in the inputs, but its label is masked: extend the labels or the loss mask over it."
        if masking.masked_token(run.trainer.data_collator) in self._tokens.stops:
            return self._pad_remedy(run).strip()
        return extend + self._pad_remedy(run)

    def _pad_remedy(self, run: Run) -> str:
        """What it also takes where the collator masks the stop token as padding, or may; else empty."""
        tokens = self._tokens
        masked_token = masking.masked_token(run.trainer.data_collator)
        if masked_token in tokens.stops:
            return (
                f" {tokens.name(masked_token)} is also the pad token, and the collator masks it wherever it stands. "
                "Set tokenizer.pad_token to a token that no text holds, such as tokenizer.unk_token, before you "
                "tokenize. Or give each row its labels, and use DataCollatorForSeq2Seq."
            )
        if self._expected.collation is None and tokens.pad in tokens.stops:
            return (
                f" {tokens.name(tokens.pad)} is also the pad token, so your collator must mask the labels by "
                "attention_mask, and not by token id."
            )
        return ""
