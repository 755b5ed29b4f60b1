"""Every private name of transformers, trl, accelerate and DeepSpeed, and every difference between releases."""
