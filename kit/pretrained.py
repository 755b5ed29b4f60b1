"""A tiny language model that has really been trained: it counts on, and now and then jumps to another number."""

import functools
import random

import torch
import transformers

import kit


def count(start, length):
    return [4 + (start + step) % 60 for step in range(length)]


@functools.cache
def _trained_weights():
    model = kit.causal_lm(hidden_size=32, num_hidden_layers=1)
    optimizer = torch.optim.Adam(model.parameters(), 2e-2)
    rng = random.Random(0)
    for _ in range(60):
        rows = [[token for _ in range(3) for token in count(rng.randrange(60), rng.randint(8, 16))] for _ in range(16)]
        ids = torch.tensor([row[:24] for row in rows])
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def counter(folder="counter", **loading):
    """The model, as `from_pretrained` gives it from a folder that also has its tokenizer."""
    model = kit.causal_lm(hidden_size=32, num_hidden_layers=1)
    model.load_state_dict(_trained_weights())
    model.save_pretrained(folder)
    kit.tokenizer().save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **loading)


def words(ids):
    return " ".join(f"w{token}" for token in ids)
