import torch

from scaffold import load_model
from scaffold.launch import launch
from train import train


def test_a_run_that_is_stopped_ends_with_the_weights_of_one_that_is_not(tmp_path):
    whole, stopped = ([f"hydra.run.dir='{tmp_path / name}'", "debug=quick"] for name in ("whole", "stopped"))
    launch(train, whole)
    assert launch(train, [*stopped, "stop_at=3"]).status == "interrupted"
    assert launch(train, stopped).status == "finished"
    weights = (load_model(tmp_path / name, "latest").state_dict() for name in ("whole", "stopped"))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
