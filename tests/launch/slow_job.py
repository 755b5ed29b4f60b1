"""A job with one step that outlasts any grace. Its argument is the number of dataloader workers.

Each rank writes its process id to `pid-RANK` once that step is under way, and to `raised-RANK` what left `train()`.
"""

import os
import sys
import time
from pathlib import Path

import kit
from kit.faults import On

SCHEDULED_STEP = 2
LAST_QUICK_STEP = 3
MICRO_BATCHES = 32
MICRO_BATCH_SECONDS = 0.5


def settings(workers):
    """The arguments of `kit.make`. Dropout makes the weights depend on the random state."""
    return {
        "model": kit.causal_lm(attention_dropout=0.2),
        "data": kit.dataset("Trainer", 320),
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": MICRO_BATCHES,
        "dataloader_num_workers": workers,
        "max_steps": 5,
        "save_strategy": "steps",
        "save_steps": SCHEDULED_STEP,
        "save_total_limit": 1,
    }


def main():
    rank = os.environ.get("RANK", "0")
    backend = "gloo" if "RANK" in os.environ else None
    trainer = kit.make(ddp_backend=backend, **settings(workers=int(sys.argv[1])))

    def dawdle(state, **_):
        if state.global_step == LAST_QUICK_STEP:
            Path(f"new-pid-{rank}").write_text(str(os.getpid()))
            os.replace(f"new-pid-{rank}", f"pid-{rank}")
            time.sleep(MICRO_BATCH_SECONDS)

    trainer.add_callback(On(substep_end=dawdle))
    try:
        trainer.train()
    except BaseException as error:
        Path(f"raised-{rank}").write_text(type(error).__name__)
        raise
    Path(f"raised-{rank}").write_text("nothing")


if __name__ == "__main__":
    main()
