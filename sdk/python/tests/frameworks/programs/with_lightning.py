import sys

import lightning
import torch
from common import STEPS, examples, model, report


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network, self.losses = model(), []

    def training_step(self, batch):
        loss = self.network(**batch).loss
        self.log("loss", loss, sync_dist=True)
        self.losses.append(self.all_gather(loss).mean().item())
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-2)


lightning.seed_everything(0)
trainer = lightning.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_steps=STEPS, default_root_dir=sys.argv[1]
)
trainer.fit(module := Module(), torch.utils.data.DataLoader(examples(), batch_size=4))
report(trainer.global_rank, module.losses)
