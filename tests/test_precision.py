import copy

import pytest
import torch
from support import have_same_weights, load_file, make_stub_args, make_test_argv
from torch import nn


def set_cpu_support(monkeypatch, is_supported):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_supported)


def test_only_hidden_layers_run_in_bf16(script, monkeypatch):
    set_cpu_support(monkeypatch, True)
    reference = script.QNetwork(9)
    network = copy.deepcopy(reference)
    script.enable_bf16(torch.device("cpu"), network)
    dtypes = {}
    for layer in network.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            layer.register_forward_hook(lambda _, __, y: dtypes.update({y.shape[1]: y.dtype}))
    obs = torch.randint(256, (4, 4, 84, 84), dtype=torch.uint8)
    q = network(obs)
    assert {width for width, dtype in dtypes.items() if dtype == torch.bfloat16} == {32, 64, 512}
    assert q.dtype == torch.float32
    assert 0 < (q - reference(obs)).norm() < 0.03 * reference(obs).norm()


def test_a_bf16_copy_uses_its_own_current_weights(agent, monkeypatch):
    set_cpu_support(monkeypatch, True)
    online = agent.QNetwork(4)
    agent.enable_bf16(torch.device("cpu"), online)
    target = copy.deepcopy(online)
    obs = torch.randint(256, (1, 4, 84, 84), dtype=torch.uint8)
    initial_q = online(obs)
    online.trunk[0].weight.data *= 2
    assert torch.equal(target(obs), initial_q)
    assert not torch.equal(online(obs), initial_q)


def test_a_bf16_run_saves_float32_weights(agent, monkeypatch):
    set_cpu_support(monkeypatch, True)
    for precision in "fp32", "bf16":
        agent.train(make_stub_args(agent, run_dir=precision, precision=precision))
    assert not have_same_weights("fp32", "bf16")
    assert {weight.dtype for weight in load_file("bf16", "model.pt").values()} == {torch.float32}
    assert not agent.load_model("bf16/model.pt").training  # its probe_q is that of float32


def test_a_cpu_without_bf16_is_refused(agent, monkeypatch):
    set_cpu_support(monkeypatch, False)
    with pytest.raises(SystemExit, match="bf16 needs a CPU with AVX512-BF16"):
        agent.main(make_test_argv(precision="bf16"))
