import pytest
import torch
from support import (
    ROOT,
    count_updates,
    have_same_weights,
    import_edited_copy,
    make_test_args,
    record_calls,
    train_until_interrupt,
)
from variant_checks import check_q_values

pytestmark = pytest.mark.gpu
SETTINGS = dict(cuda=True, cuda_graphs=True, total_timesteps=400, train_frequency=8, end_e=0.5)
NO_GRAPHS = dict(cuda_graphs=False)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_cuda_graph_gives_the_weights_of_plain_updates(script, monkeypatch, precision):
    settings = SETTINGS | dict(precision=precision)
    script.train(make_test_args(script, run_dir="plain", **settings | NO_GRAPHS))
    replays = record_calls(monkeypatch, torch.cuda.CUDAGraph, "replay")
    script.train(make_test_args(script, run_dir="graph", **settings))
    assert len(replays) > 40
    assert have_same_weights("plain", "graph")


def test_a_cuda_graph_follows_a_learning_rate_schedule(agent, monkeypatch):
    update_target_network = agent.update_target_network
    updates = record_calls(monkeypatch, agent, "update_network")

    def halve_learning_rate(*arguments):
        _, _, optimizer, *_ = updates[-1]
        optimizer.param_groups[0]["lr"] /= 2
        update_target_network(*arguments)

    monkeypatch.setattr(agent, "update_target_network", halve_learning_rate)
    agent.train(make_test_args(agent, run_dir="plain", **SETTINGS | NO_GRAPHS))
    agent.train(make_test_args(agent, run_dir="graph", **SETTINGS))
    assert have_same_weights("plain", "graph")


def test_a_stopped_run_resumes_exactly_on_the_gpu_and_also_on_the_cpu(agent):
    agent.train(make_test_args(agent, run_dir="uninterrupted", **SETTINGS))
    train_until_interrupt(agent, make_test_args(agent, run_dir="resumed", **SETTINGS), 100)
    agent.main(["--resume", "resumed"])
    assert have_same_weights("uninterrupted", "resumed")
    agent.main(["--resume", "resumed", "--no-cuda", "--total-timesteps", "440"])
    assert count_updates("resumed") == 50
    agent.main(["--resume", "resumed", "--cuda", "--total-timesteps", "480"])
    assert count_updates("resumed") == 55


def test_a_copy_with_dropout_resumes_exactly(agent):
    edited = import_edited_copy(agent, "edited", ("nn.Flatten(),", "nn.Flatten(), nn.Dropout(),"))
    settings = SETTINGS | NO_GRAPHS
    edited.train(make_test_args(edited, run_dir="uninterrupted", **settings))
    train_until_interrupt(edited, make_test_args(edited, run_dir="resumed", **settings), 100)
    edited.main(["--resume", "resumed"])
    assert have_same_weights("uninterrupted", "resumed")


def test_a_model_that_was_trained_in_bf16_is_evaluated(agent, capsys):
    agent.train(make_test_args(agent, run_dir="run", precision="bf16", **SETTINGS))
    for precision in "fp32", "bf16":
        agent.main(["--evaluate", "run/model.pt", "--eval-episodes=1", "--precision", precision])
        assert "Game 1:" in capsys.readouterr().out


def test_the_true_q_values_are_learned():
    check_q_values(ROOT / "dueling_ddqn_atari.py", cuda=True, cuda_graphs=True)
