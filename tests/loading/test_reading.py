"""Datasets that open files late, or that return None for some samples."""

import pytest
import torch

from tests.harness import logged, weights
from tests.lab.parts import Net

CALM = "model.dropout=0", "optimizer=sgd", "steps=4", "every.log=1", "batch.micro=6"


def test_with_workers_this_process_never_reads_a_sample(seen):
    assert len(seen("opens_late", "batch.workers=2", "steps=3")) == 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        "threads=1",
        "distributed.nproc=2",
        "distributed.nproc=2 distributed=fsdp",
        "distributed.nproc=3 determinism=exact",
    ],
)
def test_samples_that_are_none_are_left_out_and_counted(lab, seen, reference, layout):
    steps = seen("corrupt", *CALM, *layout.split())
    assert {step: len(numbers) for step, numbers in steps.items()} == {1: 17, 2: 12, 4: 24}
    values = {(step, name): value for step, name, value in logged(lab["a"])}
    assert [values.get((step, "train/skipped_samples")) for step in (1, 2, 3, 4)] == [7, 12, 24, None]
    assert values[1, "train/n"] == values[4, "val/n"] == pytest.approx(sum(steps[1]) / 17)
    assert (values[4, "val/count"], values[4, "val/skipped_samples"]) == (17, 13)

    model = Net(16, 3, 0, False, False)
    model.load_state_dict(weights(reference(*CALM, "optimizer.lr=0")))
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.9)
    for step, numbers in steps.items():
        x = torch.stack([torch.randn(8, generator=torch.Generator().manual_seed(number)) for number in numbers])
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), x[:, :3].argmax(1)).backward()
        optimizer.param_groups[0]["lr"] = values[step, "train/lr"]
        optimizer.step()
    torch.testing.assert_close(weights(lab["a"]), model.state_dict())
