"""A Lightning job with a place for each of four slowdowns."""

import lightning
import slow
import torch
from torch import nn


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        slow.augment(image := torch.randn(3, 32, 32))
        return image, index % 10


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        convolutions = (nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.ReLU())
        self.layers = nn.Sequential(*convolutions, nn.Flatten(), nn.Linear(32 * 28 * 28, 10))

    def on_train_batch_start(self, batch, index):
        slow.tick()

    def training_step(self, batch, index):
        slow.copy_for_average(self.layers[0])
        scores = self.layers(batch[0])
        slow.ranking_loss(scores)
        return nn.functional.cross_entropy(scores, batch[1])

    def on_train_batch_end(self, outputs, batch, index):
        slow.post_metrics()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


trainer = lightning.Trainer(
    accelerator="cpu", strategy="ddp", logger=False, enable_checkpointing=False, max_epochs=1
)
trainer.fit(Classifier(), torch.utils.data.DataLoader(Images(), batch_size=32))
