"""The test double for graph capture detects the bugs that a real CUDA graph would expose."""

import pytest
import torch
from helpers.simulated_cuda import HostSynchronizationError, SimulatedGraphCapturer, StaleBufferError
from helpers.toy_task import KERNEL_DEVICE

from charnmt_plugin.backends.cuda.attention import extend_slot_table


def capture_graph(function):
    return SimulatedGraphCapturer("cpu").capture_graph(function)


def test_capture_has_no_side_effects_and_replay_reads_the_current_inputs():
    inputs, accumulator = torch.ones(3), torch.zeros(3)
    graph, output = capture_graph(lambda: accumulator.add_(inputs)[1:] * 2)
    assert output.isnan().all() and not accumulator.any()
    graph.replay()
    inputs.fill_(5)
    graph.replay()
    assert output.tolist() == [12, 12]


def test_replay_ignores_changed_python_values_and_rebound_tensors():
    original = torch.ones(1)
    variables = {"inputs": original, "factor": 2}
    graph, output = capture_graph(lambda: variables["inputs"] * variables["factor"])
    variables.update(inputs=torch.zeros(1), factor=3)
    graph.replay()
    assert output.item() == 2


@pytest.mark.parametrize("invalidate", [list.clear, lambda tensors: tensors[0].resize_(1000)], ids=["free", "resize"])
def test_replay_rejects_a_stale_buffer(invalidate):
    tensors = [torch.ones(3)]
    graph, _ = capture_graph(lambda: tensors[0][1:] * 2)
    graph.replay()
    invalidate(tensors)
    with pytest.raises(StaleBufferError):
        graph.replay()


def test_replay_overwrites_the_output_of_a_later_graph_in_the_same_pool():
    capturer, inputs = SimulatedGraphCapturer("cpu"), torch.ones(1)
    first_graph, _ = capturer.capture_graph(lambda: inputs * 2)
    second_graph, output = capturer.capture_graph(lambda: inputs * 3)
    second_graph.replay()
    assert output.item() == 3
    first_graph.replay()
    assert output.isnan()


SYNCHRONIZING_OPERATIONS = {
    "item": lambda tensor: tensor.sum().item(),
    "branch": lambda tensor: bool(tensor.any()),
    "cpu": lambda tensor: tensor.cpu(),
    "numpy": lambda tensor: tensor.numpy(),
    "tolist": lambda tensor: tensor.tolist(),
    "nonzero": lambda tensor: tensor.nonzero(),
    "boolean_index": lambda tensor: tensor[tensor > 0],
    "host_data": lambda tensor: tensor + torch.tensor([1.0, 2.0]),
    "synchronize": lambda tensor: torch.cuda.synchronize(),
}


@pytest.mark.parametrize("name", SYNCHRONIZING_OPERATIONS)
def test_capture_rejects_host_synchronization(name):
    inputs = torch.ones(2)
    with pytest.raises(HostSynchronizationError):
        capture_graph(lambda: SYNCHRONIZING_OPERATIONS[name](inputs))
    assert inputs.tolist() == [1, 1]


@pytest.mark.skipif(KERNEL_DEVICE == "cuda", reason="needs Triton's interpreter")
def test_triton_launch_is_deferred_to_replay_and_checked_for_stale_buffers():
    slot_table = torch.tensor([[7, 0], [0, 0]])
    arguments = [torch.tensor([value]) for value in (1, 0, 1, 8)]  # Row, parent row, length, slot.
    graph, _ = capture_graph(lambda: extend_slot_table(slot_table, *arguments))
    assert slot_table[1].tolist() == [0, 0]
    arguments[-1].fill_(9)
    graph.replay()
    assert slot_table[1].tolist() == [7, 9]
    arguments.clear()
    with pytest.raises(StaleBufferError):
        graph.replay()
