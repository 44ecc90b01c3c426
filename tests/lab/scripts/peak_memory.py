"""A loop whose first step stays the best. Each rank writes its peaks of memory, in bytes, to `memory_RANK.json`."""

import json
import re
from pathlib import Path

import torch

from scaffold.distributed import rank
from scaffold.launch import launch


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def train(run):
    before = resident("VmRSS")
    task, _ = run.start()
    memory = {"host_to_start": resident("VmHWM") - before, "gpu_to_start": torch.cuda.max_memory_allocated()}
    for step, batch in run.steps():
        run.track(task.step(batch))
        run.report("val", {"loss": step})
        run.save()
    memory["gpu_to_train"] = torch.cuda.max_memory_allocated()
    assert run.load_best()
    memory["gpu_in_all"] = torch.cuda.max_memory_allocated()
    Path(f"memory_{rank()}.json").write_text(json.dumps(memory))


launch(train)
