"""transformers' own masked loss, with accumulation. The plain loop takes each batch whole."""

import torch
from torch.utils.data import DataLoader, default_collate
from transformers import BertConfig, BertForMaskedLM

from scaffold.training import Mean, Task

OVERRIDES = "batch.micro=3", "batch.eval=4"


def Model():
    torch.manual_seed(0)
    sizes = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return BertForMaskedLM(BertConfig(**sizes, **dropout, intermediate_size=16, initializer_range=0.3))


class Data:
    def __init__(self):
        tokens = torch.randint(1, 20, (153, 12), generator=torch.Generator().manual_seed(0))
        is_masked = torch.arange(12) <= tokens[:, :1] % 9
        inputs, labels = tokens.masked_fill(is_masked, 0), tokens.masked_fill(~is_masked, -100)
        rows = [{"input_ids": row, "labels": targets} for row, targets in zip(inputs, labels, strict=True)]
        self.train, self.val, self.sampler = rows[:128], rows[128:], range(128)


class AsUsuallyWritten(Task):
    def forward(self, batch):
        return {"loss": self.model(**batch).loss}


class Port(Task):
    def forward(self, batch):
        count = (batch["labels"] != -100).sum()
        return {"loss": Mean(self.model(**batch).loss * count, count)}


def plain():
    model, data = Model(), Data()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    for batch in DataLoader(data.train, 16):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    return model.state_dict(), {"val/loss": model.eval()(**default_collate(data.val)).loss.item()}
