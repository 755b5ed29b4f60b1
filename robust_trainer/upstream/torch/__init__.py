"""What the guard relies on in torch and accelerate."""
