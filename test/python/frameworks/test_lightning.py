"""Lightning's `ModelParallelStrategy`, where the user's `configure_model` calls `fully_shard`."""

import functools

import lightning
import pytest
import torch
from jobs import (
    BATCH,
    SAVED_STEP,
    STEPS,
    VOCABULARY,
    Result,
    check_same_losses,
    mean_over_ranks,
    samples,
)
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos import Transformer
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard

MICROBATCHES = 2


class LanguageModel(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = Transformer(VOCABULARY, ninp=16, nhead=2, nhid=23, nlayers=1, dropout=0)
        self.losses = []

    def configure_model(self):
        mesh = self.device_mesh["data_parallel"]
        for layer in [
            *self.model.transformer.encoder.layers,
            *self.model.transformer.decoder.layers,
        ]:
            fully_shard(layer, mesh=mesh)
        fully_shard(self.model, mesh=mesh)

    def train_dataloader(self):
        """An epoch is one step, since Lightning can't resume in the middle of one."""
        data = samples().split(BATCH)[self.current_epoch]
        return torch.utils.data.DataLoader(data, BATCH // MICROBATCHES // self.trainer.world_size)

    def training_step(self, tokens):
        scores = self.model(tokens[:, :-1], tokens[:, :-1])
        loss = torch.nn.functional.nll_loss(scores, tokens[:, 1:].flatten())
        self.losses.append(mean_over_ranks(loss))
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.3, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


def train(job, distributed_checkpoint):
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=job.ranks,
        strategy=ModelParallelStrategy(job.ranks, 1, distributed_checkpoint),
        plugins=TorchElasticEnvironment(),
        max_epochs=STEPS,
        reload_dataloaders_every_n_epochs=1,
        accumulate_grad_batches=MICROBATCHES,
        gradient_clip_val=0.5,
        callbacks=ModelCheckpoint(job.folder, "{step}", every_n_epochs=SAVED_STEP, save_top_k=-1),
        logger=False,
        enable_progress_bar=False,
    )
    module = LanguageModel()
    trainer.fit(module, ckpt_path=job.folder / f"step={SAVED_STEP}.ckpt" if job.resumes else None)
    return Result(
        module,
        torch.tensor(module.losses, dtype=torch.float64).view(-1, MICROBATCHES).mean(1).tolist(),
    )


@pytest.mark.parametrize("distributed_checkpoint", [True, False])
def test_fit(tmp_path, distributed_checkpoint):
    check_same_losses(
        functools.partial(train, distributed_checkpoint=distributed_checkpoint), tmp_path
    )
