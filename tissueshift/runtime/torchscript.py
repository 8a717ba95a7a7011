"""TorchScript's functions, which torch 2.16 has deprecated and made private. No other format also loads in 2.2."""

import warnings
from typing import Any

import torch
from torch.jit._script import interface, script
from torch.jit._serialization import load
from torch.jit._trace import trace

__all__ = ["interface", "load", "remove_batch_duplication", "script", "trace"]

warnings.filterwarnings("ignore", r"`torch\.jit\.\w+` is (deprecated|not supported)")


def remove_batch_duplication(network: Any) -> None:
    """Make each transposed convolution of an exported `network` run on its input alone. Call it before the first run.

    The export runs them on two copies of the input, which selects a faster CPU kernel but doubles the work on a GPU.
    """
    for module in network.modules():
        # A module that the trace never called has no `forward`.
        if module.original_name != "ConvTranspose3d" or not module._c._has_method("forward"):
            continue
        graph = module.graph
        if not graph.findNode("aten::chunk"):
            continue
        unpack, convolution = graph.findNode("prim::ListUnpack"), graph.findNode("aten::_convolution")
        convolution.replaceInput(0, list(graph.inputs())[1])
        unpack.outputsAt(0).replaceAllUsesWith(convolution.output())
        torch._C._jit_pass_dce(graph)
