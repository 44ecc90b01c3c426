"""The contenders. Each trains the same model on the same data, reads the loss every 50 steps, and returns
seconds a step. Only `tuned_with_metrics` computes an accuracy and writes files, as ours does."""

import itertools
import json
import logging
import tempfile
import time
import warnings
from pathlib import Path

import torch
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter

from scaffold.datasets.characters import Characters
from scaffold.datasets.digits import Digits
from scaffold.distributed import world_size
from scaffold.models.gpt import GPT
from scaffold.models.mlp import MLP
from scaffold.training.schedules import cosine


class Timer:
    def __init__(self, every=50):
        self.every, self.steps, self.ticks = every, 0, []

    def __call__(self, loss):
        self.steps += 1
        if self.steps % self.every == 0:
            loss.item()
            self.ticks.append((self.steps, time.perf_counter()))

    def result(self):
        (first, began), *_, (last, ended) = self.ticks
        return (ended - began) / (last - first)


class AtOnce(TensorDataset):
    def __getitems__(self, indices):
        return self[torch.tensor(indices)]


def parts(tuned):
    """If `tuned`, the optimizer is fused and the loader indexes a whole batch at once."""
    torch.set_num_threads(1)
    model, data = MLP(64, [128], 10, dropout=0.1), Digits().train
    optimizer = torch.optim.AdamW(model.parameters(), fused=tuned or None)
    if tuned:
        return model, optimizer, DataLoader(AtOnce(*data.tensors), 64, shuffle=True, drop_last=True, collate_fn=list)
    return model, optimizer, DataLoader(data, 64, shuffle=True, drop_last=True)


def endless(batches):
    return itertools.chain.from_iterable(itertools.repeat(batches))


def indexed(data, size):
    while True:
        for rows in torch.randperm(len(data))[: len(data) // size * size].split(size):
            yield data[rows]


def plain(model, optimizer, batches, steps, backward=torch.Tensor.backward):
    timer = Timer()
    for inputs, labels in itertools.islice(batches, steps):
        loss = cross_entropy(model(inputs), labels)
        optimizer.zero_grad()
        backward(loss)
        optimizer.step()
        timer(loss)
    return timer.result()


def textbook(steps):
    model, optimizer, loader = parts(tuned=False)
    return plain(model, optimizer, endless(loader), steps)


def tuned(steps):
    model, optimizer, loader = parts(tuned=True)
    if world_size() > 1:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    return plain(model, optimizer, indexed(loader.dataset, 64 // world_size()), steps)


def decay_groups(model, weight_decay):
    """Weight decay for the matrices, and none for biases and norms."""
    return [
        {"params": [p for p in model.parameters() if (p.ndim > 1) == decayed], "weight_decay": weight_decay * decayed}
        for decayed in (True, False)
    ]


def tuned_with_metrics(steps):
    """The tuned loop, which also logs what ours does, to TensorBoard and as lines of JSON."""
    model, optimizer, loader = parts(tuned=True)
    timer = Timer()
    losses, correct, waited, began = 0.0, 0, 0.0, time.perf_counter()
    batches = indexed(loader.dataset, 64)
    with tempfile.TemporaryDirectory() as scratch, SummaryWriter(scratch) as board:
        for step in range(1, steps + 1):
            asked = time.perf_counter()
            inputs, labels = next(batches)
            waited += time.perf_counter() - asked
            logits = model(inputs)
            loss = cross_entropy(logits, labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses += loss.item()
            correct += (logits.argmax(1) == labels).sum().item()
            if step % timer.every == 0:
                seconds = time.perf_counter() - began
                scalars = {
                    "train/loss": losses / timer.every,
                    "train/accuracy": correct / (64 * timer.every),
                    "train/lr": optimizer.param_groups[0]["lr"],
                    "train/epoch": step * 64 / len(loader.dataset),
                    "perf/samples_per_second": 64 * timer.every / seconds,
                    "perf/data_wait": waited / seconds,
                }
                for name, value in scalars.items():
                    board.add_scalar(name, value, step)
                with Path(scratch, "metrics.jsonl").open("a") as file:
                    print(json.dumps({"step": step, **scalars}), file=file)
                losses, correct, waited, began = 0.0, 0, 0.0, time.perf_counter()
            timer(loss)
    return timer.result()


def tuned_lm(path, steps, threads, size=12, every=50, device="cpu", context=64, shape=(4, 4, 128), vocabulary=None):
    """On CUDA it is also compiled, in bf16."""
    torch.set_num_threads(threads)
    data, timer, cuda = Characters(path, context), Timer(every), device == "cuda"
    model = GPT(vocabulary or data.vocabulary, context, *shape, dropout=0.0).to(device)
    optimizer = torch.optim.AdamW(decay_groups(model, 0.1), betas=(0.9, 0.99), fused=True)
    if world_size() > 1:
        model, size = DistributedDataParallel(model, gradient_as_bucket_view=True), size // world_size()
    if cuda:
        model.compile()
    for step in range(1, steps + 1):
        batch = data.train[torch.randint(len(data.train), (size,))]
        tokens, targets = (each.pin_memory().to(device, non_blocking=True) for each in batch) if cuda else batch
        with torch.autocast(device, torch.bfloat16, enabled=cuda):
            loss = cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for group in optimizer.param_groups:
            group["lr"] = 2e-3 * cosine(step, steps, 100, 0.1)
        optimizer.step()
        timer(loss)
    return timer.result()


def accelerate(steps, tuned):
    from accelerate import Accelerator

    accelerator = Accelerator()
    model, optimizer, loader = accelerator.prepare(*parts(tuned))
    return plain(model, optimizer, endless(loader), steps, accelerator.backward)


def ignite(steps, tuned):
    from ignite.engine import Events, create_supervised_trainer

    (model, optimizer, loader), timer = parts(tuned), Timer()
    trainer = create_supervised_trainer(model, optimizer, cross_entropy, output_transform=lambda *values: values[-1])
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda engine: timer(engine.state.output))
    trainer.run(loader, max_epochs=steps // len(loader))
    return timer.result()


def lightning(steps, tuned):
    import lightning

    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    (model, optimizer, loader), timer = parts(tuned), Timer()

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            timer(loss := cross_entropy(self.model(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return optimizer

    module = Module()
    module.model = model
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False)
    lightning.Trainer(max_steps=steps, accelerator="cpu", **off).fit(module, loader)
    return timer.result()
