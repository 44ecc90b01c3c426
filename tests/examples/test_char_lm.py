from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy

import scaffold
from scaffold.datasets.characters import Characters
from scaffold.errors import Mistake
from scaffold.models.gpt import GPT
from scaffold.tasks.language_model import LanguageModel
from scaffold.training import Recipe
from tests.harness import status

TEXT = "Où est la reine?\nDans le château.\n" * 40


def test_val_loss_is_over_every_character_of_the_last_tenth(lab):
    (lab.path / "a.txt").write_text(TEXT, "utf-8")
    small = "model={layers:1,width:16}", "data.context=16", "batch.size=4", "steps=3", "task.sample_length=20"
    lab.train("name=a", f"data.path={lab.path}/a.txt", *small, preset=["experiment=char_lm"])
    model, alphabet = scaffold.load_model(lab["a"]), sorted(set(TEXT))
    tokens = torch.tensor([alphabet.index(each) for each in TEXT[len(TEXT) * 9 // 10 :]])
    logits = torch.cat([model(window[None])[0] for window in tokens[:-1].split(16)])
    assert status(lab["a"])["metrics"]["val/loss"] == pytest.approx(cross_entropy(logits, tokens[1:]).item())
    assert model.head.weight is model.tokens.weight
    assert len((lab["a"] / "text/val/sample/00000003.txt").read_text("utf-8")) == 21


@pytest.mark.parametrize(("encoding", "declared"), [("utf-8-sig", "utf-8"), ("utf-16", "utf-16"), ("cp1252", "cp1252")])
def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path, encoding, declared):
    (tmp_path / "a.txt").write_text(TEXT, encoding, newline="\r\n")
    data = Characters(tmp_path / "a.txt", 20, declared)
    assert data.alphabet == "".join(sorted(set(TEXT)))
    assert "".join(data.alphabet[token] for token in data.train[0][0]) == TEXT[:20]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (TEXT.encode("cp1252"), "data.encoding"),
        (TEXT.encode("utf-16"), "data.encoding"),
        (("plain text\n" * 40).encode("utf-16-le"), "data.encoding"),
        (b"", "too few"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, content, message):
    (tmp_path / "a.txt").write_bytes(content)
    with pytest.raises(Mistake, match=message):
        Characters(tmp_path / "a.txt", 20)


def test_missing_text_is_named_and_leaves_no_folder(lab):
    with pytest.raises(Mistake, match="gone: No such file"):
        Characters(lab.path / "gone", 20)
    assert "data.path has no value" in lab.train(preset=["experiment=char_lm"], expect=2).output
    assert not lab.outputs.exists()


@pytest.mark.slow
def test_samples_do_not_crash_a_console_that_lacks_their_letters(lab):
    (lab.path / "a.txt").write_text("éè" * 200, "utf-8")
    args = "-m", "seed=0,1", "data.path=a.txt", "model={layers:1,width:16}", "steps=1", "task.sample_length=2"
    assert "\\xe" in lab.train(*args, preset=["experiment=char_lm"], cold=True, PYTHONIOENCODING="ascii").output


def test_a_padded_vocabulary_gives_samples_within_the_alphabet():
    model = GPT(vocabulary=999, context=4, layers=1, heads=1, width=8, dropout=0)
    task = LanguageModel(model, Recipe(partial(torch.optim.SGD, lr=0.1)), "abc", context=4, sample_length=30)
    sample = task.illustrate([torch.zeros(1, 4, dtype=torch.long)])["sample"]
    assert len(sample) == 31 and set(sample) <= set("abc")
