"""The tokens that start, end and pad a text, as the tokenizer and the model name them."""

from dataclasses import dataclass
from typing import Any

from transformers import PretrainedConfig

from ..upstream.transformers.language_model import base_model
from ..upstream.transformers.pretrained import token_ids

_REPLY = "7391"  # a text that no template holds by itself


@dataclass(frozen=True)
class SpecialTokens:
    """The special token ids of one run.

    Attributes:
        eos: The tokenizer's end-of-sequence token.
        stops: Every token at which generation stops.
        markers: The other added tokens, with which a format may end its turns.
    """

    tokenizer: Any
    bos: int | None
    eos: int | None
    pad: int | None
    stops: frozenset[int]
    markers: frozenset[int]

    @property
    def shortest_padding(self) -> int:
        """How many pad tokens in a row are surely padding. More, where that token also ends a text."""
        if self.pad in self.stops:
            return 4
        return 2

    def name(self, token: int | None) -> str:
        """The token as a message shows it."""
        if self.tokenizer is None:
            return f"token {token}"
        return repr(self.tokenizer.convert_ids_to_tokens(token))

    def turn_endings(self) -> frozenset[int]:
        """The visible tokens that the chat template puts after a reply, other than those that stop generation."""
        if not getattr(self.tokenizer, "chat_template", None):
            return frozenset()
        turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _REPLY}]
        try:
            _, found, ending = self.tokenizer.apply_chat_template(turns, tokenize=False).rpartition(_REPLY)
        except Exception:  # A template may reject any conversation that it was not written for.
            return frozenset()
        if not found:
            return frozenset()
        tokens = self.tokenizer.encode(ending, add_special_tokens=False)
        visible = [token for token in tokens if self.tokenizer.decode([token]).strip()]
        return frozenset(visible or tokens) - self.stops


def special_tokens(tokenizer: Any, model: Any) -> SpecialTokens:
    """Reads them from `tokenizer`; without one, from the model's configuration, which may hold mere defaults."""
    base = base_model(model)
    if tokenizer is None:
        config = getattr(base, "config", None)
        if isinstance(config, PretrainedConfig):
            config = config.get_text_config()
        pad = getattr(config, "pad_token_id", None)
        return SpecialTokens(tokenizer=None, bos=None, eos=None, pad=pad, stops=_stops(config), markers=frozenset())
    stops = _stops(tokenizer) | _stops(getattr(base, "generation_config", None))
    added = {token for token, text in tokenizer.added_tokens_decoder.items() if str(text).strip()}
    return SpecialTokens(
        tokenizer=tokenizer,
        bos=tokenizer.bos_token_id,
        eos=tokenizer.eos_token_id,
        pad=tokenizer.pad_token_id,
        stops=stops,
        markers=frozenset(added - stops - {tokenizer.bos_token_id, tokenizer.pad_token_id, tokenizer.unk_token_id}),
    )


def _stops(owner: Any) -> frozenset[int]:
    return frozenset(token_ids(getattr(owner, "eos_token_id", None)))
