"""Graph replay matches eager execution, even if the network changes between calls."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from vda.engine.acceleration import cuda_graphs
from vda.engine.acceleration.cuda_graphs import (
    CAPTURE_WARMUP_CALLS,
    list_captured_graphs,
    run_with_cuda_graph,
)

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def enable_graphs(monkeypatch):
    monkeypatch.setenv(cuda_graphs.ENABLE_ENVIRONMENT_VARIABLE, "1")


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 4))
        self.unused = nn.Linear(1, 1)
        self.cache = {"shift": torch.rand(4, device="cuda")}
        self.eager_batch_sizes = []

    def compute_outputs(self, inputs):
        self.eager_batch_sizes.append(len(inputs))
        logits = self.body(inputs) + self.cache["shift"]
        return [logits, logits.argmax(1)]

    def compute_with_host_sync(self, inputs):
        return [self.body(inputs) * float(inputs.sum())]

    def compute_with_dropout(self, inputs):
        return [nn.functional.dropout(self.body(inputs))]

    def forward(self, inputs):
        return run_with_cuda_graph(self, self.compute_outputs, inputs)[0]


def create_batch(batch_size=32):
    return torch.randn(batch_size, 8, device="cuda")


@pytest.fixture
def network():
    return Network().cuda()


@pytest.fixture
def captured_network(network):
    """A frozen network in evaluation mode, with one captured graph."""
    network.eval().requires_grad_(False)
    for _ in range(CAPTURE_WARMUP_CALLS):
        network(create_batch())
    assert len(list_captured_graphs(network)) == 1
    return network


def test_training_with_several_passes_per_step_matches_eager_training(network):
    eager_network = copy.deepcopy(network)
    eager_network.forward = lambda inputs: eager_network.compute_outputs(inputs)[0]
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for model in (network, eager_network)]
    for _ in range(4 * CAPTURE_WARMUP_CALLS):
        batch, input_gradients = [create_batch() for _ in range(3)], []
        network.eager_batch_sizes.clear()
        for model, optimizer in zip((network, eager_network), optimizers, strict=True):
            first, second, third = (tensor.clone().requires_grad_() for tensor in batch)
            (model(first) * model(second)).mean().backward()  # two graphs are pending at once
            model(third).square().mean().backward()  # accumulates onto their gradients
            optimizer.step()
            optimizer.zero_grad()
            input_gradients.append([first.grad, second.grad, third.grad])
        torch.testing.assert_close(*input_gradients)
    assert network.eager_batch_sizes == []
    torch.testing.assert_close(network.state_dict(), eager_network.state_dict())


def test_next_replay_does_not_overwrite_output(captured_network):
    batch = create_batch()
    output = captured_network(batch)
    captured_network(create_batch())
    torch.testing.assert_close(output, captured_network.compute_outputs(batch)[0])


@pytest.mark.parametrize(
    "modify_network",
    [
        lambda network: network.body[0].weight.data.mul_(2),
        lambda network: setattr(network.body[0].weight, "data", torch.rand(16, 8).cuda()),
        lambda network: network.body[1].register_buffer("running_mean", torch.rand(16).cuda()),
        lambda network: network.set_submodule("body.2", nn.ReLU()),
        lambda network: network.train(),
    ],
)
def test_output_reflects_modified_network(captured_network, modify_network):
    batch = create_batch()
    initial_output = captured_network(batch)
    modify_network(captured_network)
    torch.testing.assert_close(captured_network(batch), captured_network.compute_outputs(batch)[0])
    assert not torch.allclose(captured_network(batch), initial_output)


def test_graph_is_not_reused_for_other_shape_or_dtype(captured_network):
    assert len(captured_network(create_batch(5))) == 5
    batch = create_batch()
    with torch.autocast("cuda", torch.float16):
        assert torch.equal(captured_network(batch), captured_network.compute_outputs(batch)[0])


def test_graph_retains_tensor_evicted_from_cache(captured_network):
    batch = create_batch()
    initial_output = captured_network(batch)
    captured_network.cache.clear()
    # These allocations would overwrite the evicted tensor if it had been freed.
    _ = [torch.full([4], 99.0, device="cuda") for _ in range(100)]
    torch.testing.assert_close(captured_network(batch), initial_output)


def test_dropout_mask_differs_between_replays(network):
    batch = create_batch()
    outputs = [
        run_with_cuda_graph(network, network.compute_with_dropout, batch)[0].detach()
        for _ in range(CAPTURE_WARMUP_CALLS + 2)
    ]
    assert list_captured_graphs(network) and not torch.equal(*outputs[-2:])


def test_failed_capture_falls_back_to_eager_execution(network):
    for batch in (create_batch() for _ in range(CAPTURE_WARMUP_CALLS + 2)):
        outputs = run_with_cuda_graph(network, network.compute_with_host_sync, batch)
        torch.testing.assert_close(outputs, network.compute_with_host_sync(batch))
    assert not list_captured_graphs(network) and torch.cuda.get_sync_debug_mode() == 0


def test_graph_over_memory_budget_is_discarded(network, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MAX_MEMORY_FRACTION", 1e-9)
    for _ in range(CAPTURE_WARMUP_CALLS + 2):
        network(create_batch()).sum().backward()
    assert not list_captured_graphs(network)


def test_graphs_are_freed_with_their_network():
    gc.collect()
    initial_count, network = len(list_captured_graphs()), Network().cuda()
    for _ in range(CAPTURE_WARMUP_CALLS):
        network(create_batch())
    assert len(list_captured_graphs()) == initial_count + 1
    del network
    gc.collect()
    assert len(list_captured_graphs()) == initial_count


def test_other_threads_replay_but_do_not_capture(captured_network):
    batches = [create_batch(size) for size in [32, 7] * 50]
    expected = [captured_network.compute_outputs(batch)[0] for batch in batches]
    captured_network.eager_batch_sizes.clear()

    with ThreadPoolExecutor(2) as executor:
        actual = list(executor.map(captured_network, batches))

    torch.testing.assert_close(actual, expected)
    assert captured_network.eager_batch_sizes == [7] * 50
    assert len(list_captured_graphs(captured_network)) == 1
