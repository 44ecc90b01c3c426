"""Defines the task, which computes the loss and the metrics of a batch."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from scaffold.training import Task


class Classify(Task):
    def forward(self, batch: list[Tensor]) -> dict[str, Tensor]:
        """Return one value per sample. The library averages them over micro-batches and processes."""
        inputs, labels = batch
        logits = self.model(inputs)
        loss = cross_entropy(logits, labels, reduction="none")
        is_correct = logits.argmax(1) == labels
        return {"loss": loss, "accuracy": is_correct}
