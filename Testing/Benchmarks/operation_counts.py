"""Counting the torch operations of a job, and those among them that make the host wait for a GPU.

The counts can be taken on the CPU. They are then slightly higher than on CUDA, where volumes are not split into blocks.
"""

import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import tissueshift

PACKAGE_DIRECTORY = Path(tissueshift.__file__).parent
# These operators return a number, or a tensor whose shape depends on the values.
_BLOCKING_OPERATORS = {"_local_scalar_dense", "nonzero", "masked_select", "_unique2", "unique_dim", "bincount", "equal"}
_BLOCKING_OPERATORS |= {"_linalg_check_errors"}
_TRANSFER_METHODS = {torch.Tensor.cpu, torch.Tensor.tolist}


@dataclass
class OperationCounts:
    """The counts by the module and function of TissueShift that made the call."""

    operations: Counter[str] = field(default_factory=Counter)  # without views, which launch no kernel
    round_trips: Counter[str] = field(default_factory=Counter)


def count_operations(function: Callable[[], object]) -> OperationCounts:
    """Call `function` with one thread, because torch's modes see only the thread that entered them."""
    counts, thread_count = OperationCounts(), torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with _OperatorCounter(counts), _TransferCounter(counts):
            function()
    finally:
        torch.set_num_threads(thread_count)
    return counts


class _OperatorCounter(TorchDispatchMode):
    def __init__(self, counts: OperationCounts) -> None:
        super().__init__()
        self._counts = counts

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        # A traced network computes sizes as integer scalars, which stay on the host.
        tensors = [item for item in args if isinstance(item, torch.Tensor)]
        is_size = bool(tensors) and all(item.ndim == 0 and item.dtype == torch.int64 for item in tensors)
        if not (func.is_view or is_size or name in ("_unsafe_view", "empty", "new_empty")):
            caller = _find_caller()
            self._counts.operations[caller] += 1
            has_mask = name == "index" and any(index is not None and index.dtype == torch.bool for index in args[1])
            if has_mask or name in _BLOCKING_OPERATORS:
                self._counts.round_trips[caller] += 1
        return func(*args, **kwargs or {})


class _TransferCounter(TorchFunctionMode):
    def __init__(self, counts: OperationCounts) -> None:
        super().__init__()
        self._counts = counts

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if func in _TRANSFER_METHODS:
            self._counts.round_trips[_find_caller()] += 1
        return func(*args, **kwargs or {})


def _find_caller() -> str:
    """Return the innermost function of TissueShift on the stack, apart from the array conversions."""
    frame, prefix = sys._getframe(), str(PACKAGE_DIRECTORY)
    while frame.f_back and (not frame.f_code.co_filename.startswith(prefix) or frame.f_code.co_name == "to_numpy"):
        frame = frame.f_back
    return f"{frame.f_globals['__name__'].removeprefix('tissueshift.')}.{frame.f_code.co_name}"
