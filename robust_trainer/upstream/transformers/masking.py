"""How transformers' collator for language models makes labels of a row's own tokens."""

from typing import Any

from transformers import DataCollatorForLanguageModeling


def masked_token(collator: Any) -> int | None:
    """The token that this collator takes for padding wherever it stands, and so never labels."""
    if not isinstance(collator, DataCollatorForLanguageModeling) or collator.mlm:
        return None
    token: int | None = getattr(getattr(collator, "tokenizer", None), "pad_token_id", None)
    return token


def draws_labels(collator: Any) -> bool:
    """Whether this collator picks the tokens that it labels at random."""
    return isinstance(collator, DataCollatorForLanguageModeling) and bool(collator.mlm)
