"""A small language model in fp16 under somebody else's trainer. Rank 1's loss turns into a NaN."""

import os
import sys

import job_device
import torch
import transformers

STEPS, FIRST_NAN = 30, 12
job_device.select()
rank, on_cpu = int(os.environ["RANK"]), job_device.DEVICE == "cpu"
if not on_cpu:  # Trainers take it for the number of the GPU.
    os.environ["ACCELERATE_TORCH_DEVICE"] = f"cuda:{torch.cuda.current_device()}"
    os.environ["LOCAL_RANK"] = str(torch.cuda.current_device())
config = transformers.GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2)
model, passes = transformers.GPT2LMHeadModel(config), iter(range(10**6))
model.lm_head.register_forward_hook(
    lambda *io: io[2] * torch.nan if next(passes) >= FIRST_NAN and rank == 1 else None
)
samples = [{"input_ids": row, "labels": row} for row in torch.randint(64, (1000, 16))]

if sys.argv[1] == "hugging_face":
    arguments = transformers.TrainingArguments(
        max_steps=STEPS,
        fp16=not on_cpu,
        use_cpu=on_cpu,
        logging_steps=5,
        save_strategy="no",
        dataloader_num_workers=1,
    )
    transformers.Trainer(model, arguments, train_dataset=samples).train()
else:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            self.log("train_loss", loss := self.model(**batch).loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    device = torch.empty(0, device=job_device.DEVICE).device
    lightning.Trainer(
        accelerator=job_device.DEVICE,
        strategy=lightning.pytorch.strategies.DDPStrategy(parallel_devices=[device] * 2),
        devices=2 if on_cpu else "auto",
        precision="32" if on_cpu else "16-mixed",
        max_steps=STEPS,
        log_every_n_steps=5,
        enable_checkpointing=False,
    ).fit(Module(), torch.utils.data.DataLoader(samples, 8, num_workers=1, pin_memory=not on_cpu))
