"""A trainer that saves every 40 steps, fails at 85, resumes, and has a NaN from step 90 on."""

import os
import sys

import torch

is_resumed = os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
samples = [{"x": row} for row in torch.randn(2000, 4)]


def loss_at(step, output):
    if step == 85 and not is_resumed:
        raise OSError("bad shard")
    return output.square().mean() * (torch.nan if step >= 90 else 1)


if sys.argv[1] == "hugging_face":
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, x):
            return {"loss": loss_at(trainer.state.global_step, super().forward(x))}

    arguments = transformers.TrainingArguments("saved", max_steps=110, save_steps=40, use_cpu=True)
    trainer = transformers.Trainer(Model(4, 1), arguments, train_dataset=samples)
    trainer.train(resume_from_checkpoint=is_resumed or None)
else:
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return loss_at(self.global_step, self.layer(batch["x"]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    saver = lightning.pytorch.callbacks.ModelCheckpoint("saved", "{step}", every_n_train_steps=40)
    lightning.Trainer(accelerator="cpu", max_steps=110, callbacks=[saver], logger=False).fit(
        Module(),
        torch.utils.data.DataLoader(samples, 8),
        ckpt_path="saved/step=80.ckpt" if is_resumed else None,
    )
