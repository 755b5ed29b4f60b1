"""A script that knows nothing of resuming. In its first attempt one rank is killed."""

import os
import signal
import sys

import torch

import kit
from kit import ranks
from kit.mishaps import ends_once, first_step

engine, victim = sys.argv[1], int(sys.argv[2])
saving = {"max_steps": 10, "save_strategy": "steps", "save_steps": 4}


def make(**more):
    return ranks.make(engine, model=kit.causal_lm(), **saving, **more)


trainer = make()
began = first_step(trainer)
if ranks.rank() == victim:
    trainer.add_callback(ends_once(6, signal.SIGKILL))
trainer.train()
assert ranks.active_engine(trainer) == engine

whole = make(stock=True, output_dir="stock")
whole.train()
result = {"began": began[0], "is_unbroken_run": kit.same(ranks.shards(trainer), ranks.shards(whole))}
torch.save(result | {"restarts": int(os.environ["TORCHELASTIC_RESTART_COUNT"])}, f"result-{ranks.rank()}.pt")
torch.distributed.barrier()
os._exit(0)
