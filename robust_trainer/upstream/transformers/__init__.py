"""What the guard relies on in transformers."""
