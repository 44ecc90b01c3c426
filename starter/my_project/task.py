"""The task: what a step means."""

from torch import Tensor
from torch.nn.functional import cross_entropy

from scaffold.training import Task


class Classify(Task):
    def forward(self, batch: list[Tensor]) -> dict[str, Tensor]:
        """A value for each sample. The library takes the means, over micro-batches and processes."""
        inputs, labels = batch
        logits = self.model(inputs)
        return {"loss": cross_entropy(logits, labels, reduction="none"), "accuracy": logits.argmax(1) == labels}
