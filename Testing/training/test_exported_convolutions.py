"""Exporting a network preserves the results of its convolutions."""

import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from tissueshift.core import MODELS_DIRECTORY
from tissueshift.runtime import torchscript
from tissueshift.runtime.run import inference_mode
from tissueshift.training.export import trace_network


@pytest.fixture(scope="module")
def networks():
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv3d(2, 4, 3, padding=1),
        nn.Conv3d(4, 4, 3, stride=(2, 1, 2), padding=1, bias=False),
        nn.Conv3d(4, 3, 1),
        nn.ConvTranspose3d(3, 2, 2, stride=2),
        nn.Conv3d(2, 2, 1, stride=2),
    )
    return network.half().float(), trace_network(network, (torch.rand(1, 2, 8, 8, 8),)).float()


@given(st.integers(1, 2), st.tuples(*[st.integers(1, 11)] * 3))
def test_exported_network_matches_its_source_at_any_input_size(networks, batch_size, shape):
    source, exported = networks
    volume = torch.rand(batch_size, 2, *shape)
    with inference_mode():
        torch.testing.assert_close(exported(volume), source(volume))


def list_transposed_operators(network):
    modules = [module for module in network.modules() if module.original_name == "ConvTranspose3d"]
    graphs = [module._c._get_method(name).graph for module in modules for name in module._c._method_names()]
    return {node.kind() for graph in graphs for node in graph.nodes() if node.kind().startswith("aten::")}


def test_the_form_for_a_gpu_gives_the_same_result(networks):
    source, exported = networks
    network, volume = torchscript.load(io.BytesIO(exported.save_to_buffer())), torch.rand(2, 2, 5, 6, 7)
    torchscript.remove_batch_duplication(network)
    assert list_transposed_operators(network) == {"aten::_convolution"}
    with inference_mode():
        torch.testing.assert_close(network(volume), source(volume))


@pytest.mark.parametrize("path", sorted(MODELS_DIRECTORY.glob("*.pt")), ids=lambda path: path.stem)
def test_bundled_models_have_a_form_for_a_gpu(path):
    network = torchscript.load(path)
    torchscript.remove_batch_duplication(network)
    assert list_transposed_operators(network) <= {"aten::_convolution"}
