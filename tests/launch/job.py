"""A job that knows nothing of robust_trainer. Its argument says what is wrong with it."""

import atexit
import json
import sys
from pathlib import Path

import torch
import transformers
from datasets import Dataset

flaw = sys.argv[1]
tokenizer = transformers.AutoTokenizer.from_pretrained("model")
rows = [[4 + row, 20, 21, 22, 23, tokenizer.eos_token_id] for row in range(16)]
labels = [[-100, -100, *row[2:]] for row in rows]
arguments = transformers.TrainingArguments(
    "out",
    use_cpu=True,
    ddp_backend="gloo" if torch.distributed.is_torchelastic_launched() else None,
    per_device_train_batch_size=2,
    max_steps=3,
    logging_steps=1,
    save_strategy="no",
    report_to="none",
)
trainer = transformers.Trainer(
    transformers.AutoModelForCausalLM.from_pretrained("model"),
    arguments,
    train_dataset=Dataset.from_dict({"input_ids": rows, "labels": labels}),
    processing_class=tokenizer,
)
weight = trainer.model.get_input_embeddings().weight
if arguments.process_index == arguments.world_size - 1:
    if flaw == "bad step":
        weight.register_hook(lambda grad: grad * torch.nan if trainer.state.global_step == 1 else grad)
    if flaw == "bad weight":
        weight.data[0, 0] = torch.nan

atexit.register(Path("ran-exit-handler").touch)
try:
    result = trainer.train()
finally:
    trainer.save_model()
outcome = {"world": arguments.world_size, "skipped": result.metrics["skipped_steps"], "finite": weight.isfinite().all()}
Path(f"rank{arguments.process_index}.json").write_text(json.dumps(outcome, default=bool))
