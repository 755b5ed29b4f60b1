"""What the guard relies on in TRL."""
