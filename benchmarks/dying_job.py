"""The script that `benchmarks.survival` keeps starting. Without an option it is an ordinary one, with no edit."""

import sys

import transformers
from datasets import load_from_disk
from transformers.trainer_utils import get_last_checkpoint

more = {"enable_jit_checkpoint": True} if "--jit" in sys.argv else {}
args = transformers.TrainingArguments(
    "out",
    num_train_epochs=1,
    per_device_train_batch_size=4,
    learning_rate=1e-3,
    save_steps=250,
    logging_steps=10,
    use_cpu=True,
    report_to="none",
    disable_tqdm=True,
    **more,
)
trainer = transformers.Trainer(
    transformers.AutoModelForCausalLM.from_pretrained("../model"),
    args,
    train_dataset=load_from_disk("../data"),
    data_collator=transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained("../model")),
)
if "--peer" in sys.argv:
    from kit import peer

    trainer.add_callback(peer.callback())
if "--resume" in sys.argv:
    trainer.train(resume_from_checkpoint=get_last_checkpoint("out"))
else:
    trainer.train()
