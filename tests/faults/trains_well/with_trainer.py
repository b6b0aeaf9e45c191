"""Hugging Face's Trainer on a small GPT-2, with accumulation, evaluations and six epochs."""

import small_job as job
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

CASE = {"ranks": 2, "backends": ["gloo"]}

torch.manual_seed(0)
starts = torch.randint(64, (212, 1))
rows = [{"input_ids": row, "labels": row} for row in (starts + torch.arange(16)) % 64]
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=1, n_head=2))
arguments = TrainingArguments(
    job.own_directory(),
    use_cpu=True,
    ddp_backend="gloo",
    num_train_epochs=6,
    learning_rate=0.003,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=3,
    eval_strategy="epoch",
    save_strategy="no",
    disable_tqdm=True,
    report_to=[],
)
Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:32]).train()
job.finish()
