"""CTC on padded frames, stepped by hand with a clipping of its own, and scored by torchmetrics in `summarize`."""

from itertools import groupby

import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from torchmetrics.functional.text import edit_distance
from torchmetrics.text import EditDistance

from scaffold.training import Task

OVERRIDES = ("schedule=cosine",)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm, self.head = nn.LSTM(5, 16, batch_first=True), nn.Linear(16, 5)

    def forward(self, frames):
        return self.head(self.lstm(frames)[0]).log_softmax(-1)


class Data:
    def __init__(self):
        generator = torch.Generator().manual_seed(0)
        words = [torch.randint(1, 5, (2 + number % 4,), generator=generator) for number in range(153)]
        rows = [(3 * torch.eye(5)[word].repeat_interleave(3, 0), word) for word in words]
        self.train, self.val, self.sampler = rows[:128], rows[128:], range(128)

    @staticmethod
    def collate_fn(rows):
        frames, words = zip(*rows, strict=True)
        lengths = [torch.tensor([len(each) for each in column]) for column in (frames, words)]
        return pad_sequence(frames, batch_first=True), torch.cat(words), *lengths


def loss_and_texts(model, batch):
    frames, words, frame_counts, word_lengths = batch
    scores = model(frames)
    paths = [row[:count].tolist() for row, count in zip(scores.argmax(-1), frame_counts, strict=True)]
    guesses = ["".join(str(letter) for letter, _ in groupby(path) if letter) for path in paths]
    truths = ["".join(map(str, word.tolist())) for word in words.split(word_lengths.tolist())]
    return nn.functional.ctc_loss(scores.transpose(0, 1), words, frame_counts, word_lengths), (guesses, truths)


class Port(Task):
    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        self.edits = EditDistance(reduction="sum")

    def forward(self, batch):
        loss, texts = loss_and_texts(self.model, batch)
        return {"loss": loss, "outputs": texts}

    def train_step(self, batch):
        loss = self.forward(batch.micros[0].data)["loss"]
        loss.backward()
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.learner.optimizer.step()
        self.learner.optimizer.zero_grad()
        return {"loss": loss.detach()}

    def summarize(self, outputs):
        self.edits.update(*outputs)
        return {"edits": self.edits.compute()}


def plain():
    model, data = Model(), Data()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8)
    for batch in DataLoader(data.train, 16, collate_fn=data.collate_fn):
        optimizer.zero_grad()
        loss_and_texts(model, batch)[0].backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
    loss, texts = loss_and_texts(model, data.collate_fn(data.val))
    return model.state_dict(), {"val/loss": loss.item(), "val/edits": edit_distance(*texts, reduction="sum").item()}
