import torch

from scaffold import load_model
from scaffold.launch import launch
from train import train


def test_a_resumed_run_ends_with_the_same_weights_as_an_uninterrupted_one(tmp_path):
    whole = [f"hydra.run.dir='{tmp_path / 'whole'}'", "debug=quick"]
    stopped = [f"hydra.run.dir='{tmp_path / 'stopped'}'", "debug=quick"]
    launch(train, whole)
    assert launch(train, [*stopped, "stop_at=3"]).status == "interrupted"
    assert launch(train, stopped).status == "finished"
    expected = load_model(tmp_path / "whole", "latest").state_dict()
    resumed = load_model(tmp_path / "stopped", "latest").state_dict()
    torch.testing.assert_close(resumed, expected, rtol=0, atol=0)
