import random
from pathlib import Path

import pytest

from tests.harness import ROOT

FASHION = Path("/usr/share/datasets/fashion-mnist")


@pytest.fixture(params=["default", *sorted(path.stem for path in ROOT.glob("conf/experiment/*.yaml"))])
def shipped(request, lab):
    """The overrides that choose each shipped experiment, with small batches and short evaluations."""
    if request.param == "fashion_mnist" and not FASHION.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    (lab.path / "text.txt").write_text("".join(random.Random(0).choices("abcdefgh \n", k=5000)))
    needed = {"char_lm": ["data.path=text.txt", "task.sample_length=5"], "fashion_mnist": [f"data.root={FASHION}"]}
    chosen = [] if request.param == "default" else [f"experiment={request.param}"]
    return *chosen, *needed.get(request.param, []), "batch.size=12", "diagnose.eval_batches=1"
