"""A Hugging Face Trainer job with a place for each of four slowdowns."""

import slow
import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments


def collate(rows):
    slow.tokenize_in_worker()
    return {"input_ids": torch.stack(rows), "labels": torch.stack(rows)}


class WeightedTrainer(Trainer):
    def compute_loss(self, model, inputs, **options):
        slow.class_weights(inputs["labels"][0].tolist())
        return super().compute_loss(model, inputs, **options)


class Callback(TrainerCallback):
    def on_step_begin(self, *args, **kwargs):
        slow.tick()

    def on_step_end(self, *args, model, **kwargs):
        slow.compress_state(model)


model = GPT2LMHeadModel(GPT2Config(vocab_size=200, n_layer=2, n_head=2, n_embd=128, n_positions=64))
for block in model.transformer.h:
    block.mlp.register_forward_hook(slow.activation_statistics)
arguments = TrainingArguments(
    "saved",
    max_steps=10**5,
    save_strategy="no",
    use_cpu=True,
    ddp_backend="gloo",
    report_to=[],
    disable_tqdm=True,
    remove_unused_columns=False,
    dataloader_num_workers=int(slow.IN_WORKER),
)
rows = list(torch.randint(200, (50_000, 64)))
WeightedTrainer(model, arguments, collate, rows, callbacks=[Callback()]).train()
