"""A LightningModule with torchmetrics, wrapped unchanged. The plain loop is Lightning's own Trainer."""

import lightning
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MaxMetric, MetricCollection, SumMetric
from torchmetrics.classification import MulticlassF1Score, MulticlassJaccardIndex, MulticlassPrecision

from scaffold.training import Task

OVERRIDES = ("every.eval=2",)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))
        scores = {"f1": MulticlassF1Score(3), "precision": MulticlassPrecision(3), "iou": MulticlassJaccardIndex(3)}
        self.metrics = nn.ModuleDict({"of_val": MetricCollection(scores), "of_train": SumMetric()})
        self.best_iou = MaxMetric()

    def training_step(self, batch, index):
        logits = self.net(batch[0])
        self.metrics["of_train"].update((logits.argmax(1) == batch[1]).sum())
        return cross_entropy(logits, batch[1])

    def validation_step(self, batch, index):
        logits = self.net(batch[0])
        self.metrics["of_val"].update(logits, batch[1])
        self.log("loss", cross_entropy(logits, batch[1]))

    def on_validation_epoch_end(self):
        scores = self.metrics["of_val"].compute()
        self.metrics["of_val"].reset()
        self.best_iou.update(1 - scores["iou"])  # Its greatest is the first, which a reset would lose.
        for name, score in {
            **scores,
            "best": self.best_iou.compute(),
            "hits": self.metrics["of_train"].compute(),
        }.items():
            self.log(name, score)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


class Data:
    def __init__(self):
        inputs = torch.randn(203, 8, generator=torch.Generator().manual_seed(0))
        labels = inputs[:, :3].argmax(1)
        self.train, self.val = TensorDataset(inputs[:128], labels[:128]), TensorDataset(inputs[128:], labels[128:])
        self.sampler = range(128)


class Port(Task):
    def forward(self, batch, split):
        logged = {}
        self.model.log = logged.__setitem__
        if split == "train":
            return {"loss": self.model.training_step(batch, 0)}
        self.model.validation_step(batch, 0)
        return logged

    def summarize(self, outputs):
        logged = {}
        self.model.log = logged.__setitem__
        self.model.on_validation_epoch_end()
        return logged

    unsaved = ("model.log",)


def plain():
    model, data = Model(), Data()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, val_check_interval=2, num_sanity_val_steps=0, **quiet)
    trainer.fit(model, DataLoader(data.train, 16), DataLoader(data.val, 16))
    return model.state_dict(), {f"val/{name}": score.item() for name, score in trainer.callback_metrics.items()}
