"""`scaffold predict`, the best checkpoints and their average, and `batch.micro=auto`."""

import csv
import json
import shutil
import sys

import pytest
import torch
from omegaconf import OmegaConf

from tests.harness import ROOT, Process, bits, logged, status, weights

sys.path.append(str(ROOT / "tests/lab"))
from predicting import Data, Model

PARTS = "data._target_=predicting.Data", "model._target_=debugged.Model", "task._target_=predicting.Predicts"
slow = pytest.mark.slow


def by_plain_torch(run, dataset):
    model = Model()
    model.load_state_dict(weights(run, "best"))
    with torch.no_grad():
        return model(torch.stack([dataset[index]["x"] for index in range(len(dataset))])).softmax(1)


def read(path):
    with path.open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    assert header == ["id", "p_0", "p_1", "p_2"]
    return [row[0] for row in rows], torch.tensor([list(map(float, row[1:])) for row in rows])


def test_each_sample_has_one_row_in_order_and_the_same_bits_on_any_number_of_processes(lab, reference):
    run = reference(*PARTS)
    lab.scaffold("predict", run, "--split", "new", "--out", "one.csv")
    ids, values = read(lab.path / "one.csv")
    assert ids == [f'\'={index},"é"' for index in range(2100)]
    torch.testing.assert_close(values, by_plain_torch(run, Data().new))
    lab.scaffold("predict", run, "distributed.nproc=3", "--split", "more/stream", "--out", "three.pt")
    three = torch.load(lab.path / "three.pt", weights_only=True)
    assert three["id"] == [each[1:] for each in ids] and three["p"].equal(values)
    assert sorted(path.name for path in lab.path.iterdir()) == ["one.csv", "three.pt"]


@slow
def test_predict_runs_under_torchrun(lab, reference):
    run = reference(*PARTS)
    torchrun = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "scaffold"
    Process(*torchrun, "predict", run, "--split=new", "--out=p.csv", cwd=lab.path).wait()
    torch.testing.assert_close(read(lab.path / "p.csv")[1], by_plain_torch(run, Data().new))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--split nwe --out p.csv", "It has train, val, new"),
        ("--split more --out p.csv", "Name one: more/stream"),
        ("--split new --out p.json", "name a .csv or a .pt"),
        ("--split new --out p.csv task._target_=debugged.Classify", "has no method `predict"),
    ],
)
def test_a_mistake_gets_a_short_error_and_leaves_no_file(lab, reference, arguments, message):
    said = lab.scaffold("predict", reference(*PARTS), *arguments.split(), expect=2).output
    assert message in said and "Traceback" not in said and not list(lab.path.iterdir())


@slow
def test_folds_are_stacked_and_averaged_and_never_mixed_up(lab):
    folds = "+data.fold=0,1,2", "batch.size=24,20,12", "zip_keys=[data.fold,batch.size]"
    lab.train("-m", "name=cv", *PARTS, *folds, "optimizer.lr=1e-6,0.02", "average_over=[data.fold,batch.size]")
    jobs = sorted(lab["cv"].glob("*lr-0.02*"), key=lambda job: OmegaConf.load(job / "config.yaml").data.fold)

    def combine(how, split, *runs, expect=0):
        arguments = *(runs or [lab["cv"]]), "--combine", how, "--split", split, "--out", "p.csv"
        return lab.scaffold("predict", *arguments, expect=expect).output

    combine("mean", "new")
    expected = sum(by_plain_torch(job, Data().new) for job in jobs) / 3
    torch.testing.assert_close(read(lab.path / "p.csv")[1], expected)
    combine("stack", "val")
    found = dict(zip(*read(lab.path / "p.csv"), strict=True))
    assert len(found) == 90
    for fold, job in enumerate(jobs):
        rows = torch.stack([found[f"p{index}"] for index in range(fold, 90, 3)])
        torch.testing.assert_close(rows, by_plain_torch(job, Data(fold).val))

    before = (lab.path / "p.csv").read_bytes()
    assert "folds overlap" in combine("stack", "train", *jobs[:2], expect=2)
    assert "'id' disagrees in row 0" in combine("mean", "val", *jobs[:2], expect=2)
    assert (lab.path / "p.csv").read_bytes() == before
    for command in (["eval"], ["export", "w.pt"]):
        assert "luckiest" in lab.scaffold(command[0], lab["cv"], *command[1:], expect=2).output


def test_the_best_checkpoints_survive_a_lost_disk_and_their_mean_can_be_scored(lab):
    options = "name=a", *PARTS, "mirror=bucket", "optimizer.lr=0.3", "every.eval=1"
    options += "checkpoint.keep=1", "checkpoint.keep_best=4"
    lab.train(*options, "stop_at=17", expect=75)
    shutil.rmtree(lab.outputs)
    lab.train(*options)
    losses = {step: value for step, name, value in logged(lab["a"]) if name == "val/loss"}
    best = sorted(losses, key=losses.get)[:4]
    assert min(best) < 17
    for run in (lab["a"], lab.path / "bucket/a"):
        assert {int(path.name[5:]) for path in run.glob("checkpoints/step_*")} == {*best, 20}

    lab.scaffold("export", "outputs/a", "mean.pt", "--average", 3)
    kept = [weights(lab["a"], f"step_{step:08d}") for step in best[:3]]
    model = Model()
    model.load_state_dict({key: sum(each[key] for each in kept) / 3 for key in kept[0]})
    torch.testing.assert_close(torch.load(lab.path / "mean.pt"), model.state_dict())
    samples = torch.utils.data.default_collate([Data().val[index] for index in range(30)])
    expected = torch.nn.functional.cross_entropy(model(samples["x"]), samples["y"]).item()
    said = lab.scaffold("eval", "outputs/a", "init_from=mean.pt", "--json").output
    assert json.loads(said.splitlines()[-1])["val/loss"] == pytest.approx(expected, rel=1e-4)
    assert "checkpoint.keep_best" in lab.scaffold("export", "outputs/a", "x.pt", "--average", 5, expect=2).output


@pytest.mark.parametrize(("processes", "largest"), [(1, 7), pytest.param(2, 5, marks=slow)])
def test_an_automatic_micro_batch_is_the_largest_for_all_ranks_and_its_search_leaves_no_trace(lab, processes, largest):
    options = *PARTS, "model._target_=predicting.Hungry", f"distributed.nproc={processes}", "steps=6"
    lab.train("name=given", *options, f"batch.micro={largest}")
    assert "fits" in lab.train("name=a", *options, "batch.micro=auto", "stop_at=3", expect=75).output
    assert "fits" not in lab.train("name=a", *options, "batch.micro=auto").output
    assert OmegaConf.load(lab["a"] / "config.yaml").batch.micro == largest
    assert bits(weights(lab["a"])) == bits(weights(lab["given"])) and status(lab["a"])["status"] == "finished"


HUGGING_FACE = """
import peft, torch, transformers
from debugged import Classify

def model(saves_pooler, **_):
    base = transformers.AutoModelForSequenceClassification.from_pretrained("base", num_labels=3)
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, modules_to_save=["pooler"] * saves_pooler)
    return peft.get_peft_model(base, config)

class Task(Classify):
    def __init__(self, model, recipe):
        super().__init__(model, recipe)
        words = "[PAD] [UNK] [CLS] [SEP] [MASK] red cat".split()
        self.tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})

    def forward(self, batch):
        return {"loss": self.model(input_ids=batch["y"][:, None], labels=batch["y"]).loss}
"""


@slow
def test_an_exported_adapter_has_the_tokenizer_and_all_that_it_needs_or_is_refused(lab):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    import scaffold

    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1}
    transformers.BertForMaskedLM(transformers.BertConfig(**sizes, num_attention_heads=1)).save_pretrained(
        lab.path / "base"
    )
    (lab.path / "released.py").write_text(HUGGING_FACE.replace('"base"', repr(str(lab.path / "base"))))
    options = *PARTS, "model._target_=released.model", "task._target_=released.Task", "steps=2"
    lab.train("-m", "name=s", *options, "+model.saves_pooler=false,true")
    without, whole = sorted(lab.runs())
    assert "leaves out bert.pooler.dense," in lab.scaffold("export", without, "adapter", expect=2).output
    assert not (lab.path / "adapter").exists()
    lab.scaffold("export", whole, "adapter")
    tokens = transformers.AutoTokenizer.from_pretrained(lab.path / "adapter")("red cat", return_tensors="pt")
    assert tokens["input_ids"].tolist() == [[2, 5, 6, 3]]
    base = transformers.AutoModelForSequenceClassification.from_pretrained(lab.path / "base", num_labels=3)
    released = peft.PeftModel.from_pretrained(base, lab.path / "adapter").eval()
    torch.testing.assert_close(released(**tokens).logits, scaffold.load_model(whole)(**tokens).logits)


def test_the_outputs_of_an_evaluation_can_be_saved_as_csv(lab):
    lab.train("name=a", "experiment=gan", "steps=1", preset=())
    lab.scaffold("eval", "outputs/a", "--outputs", "outputs.csv")
    lab.scaffold("eval", "outputs/a", "--outputs", "outputs.pt")
    _, *rows = csv.reader((lab.path / "outputs.csv").read_text().splitlines())
    expected = torch.cat([each.flatten(1) for each in torch.load(lab.path / "outputs.pt")], 1)
    assert torch.tensor([list(map(float, row)) for row in rows]).equal(expected)
