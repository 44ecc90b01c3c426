"""distilgpt2 with LoRA, saved every 10 steps. Both contenders use the model's own loss, and clip the gradients."""

import tempfile
import warnings

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, PrinterCallback, Trainer, TrainerCallback, TrainingArguments

from benchmarks.loops import Timer
from scaffold.training import Task

SIZE, STEPS, LOG, SAVE = 4, 45, 5, 10
OVERRIDES = (
    *("model=lora", "task._target_=benchmarks.lora.OwnLoss", "data._target_=benchmarks.lora.Tokens"),
    *(f"batch.size={SIZE}", f"steps={STEPS}", f"every.log={LOG}", f"every.save={SAVE}", "checkpoint.frozen=once"),
    *("clip_norm=1", "optimizer.lr=5e-5", "threads=2", "device=cpu"),
)


def model():
    pretrained = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    return get_peft_model(pretrained, LoraConfig(task_type="CAUSAL_LM", r=8, fan_in_fan_out=True))


class Tokens:
    def __init__(self):
        rows = torch.randint(50257, (400, 64), generator=torch.Generator().manual_seed(0))
        self.train = [{"input_ids": row, "labels": row} for row in rows]
        self.val = self.train[:1]


class OwnLoss(Task):
    def forward(self, batch):
        return {"loss": self.model(**batch, use_cache=False).loss}


def trainer():
    warnings.simplefilter("ignore")
    torch.set_num_threads(2)
    timer = Timer(LOG)

    class Timing(TrainerCallback):
        def on_step_end(self, *_, **__):
            timer(torch.zeros(()))

    with tempfile.TemporaryDirectory() as scratch:
        periods = {"max_steps": STEPS, "logging_steps": LOG, "save_steps": SAVE, "save_total_limit": 3}
        arguments = TrainingArguments(
            scratch, per_device_train_batch_size=SIZE, use_cpu=True, report_to="none", disable_tqdm=True, **periods
        )
        loop = Trainer(model(), arguments, train_dataset=Tokens().train, callbacks=[Timing()])
        loop.remove_callback(PrinterCallback)
        loop.train()
    return timer.result()
