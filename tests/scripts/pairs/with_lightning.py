import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from parts import network, pictures
from torch.utils.data import DataLoader


class Classifier(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = network()

    def training_step(self, batch, index):
        return F.cross_entropy(self.network(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("loss", self.training_step(batch, index))

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 10, 0.5)]


trainer = pl.Trainer(
    max_epochs=100, gradient_clip_val=2.0, accumulate_grad_batches=2, logger=False, enable_checkpointing=False
)
trainer.fit(Classifier(), DataLoader(pictures(), batch_size=4, shuffle=True), DataLoader(pictures("held_"), 8))
