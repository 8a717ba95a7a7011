"""Trained models: a TorchScript file NAME.pt with its card NAME.json."""

from __future__ import annotations

import functools
import io
from dataclasses import dataclass
from pathlib import Path

import torch

from tissueshift.core import MODELS_DIRECTORY
from tissueshift.runtime import torchscript
from tissueshift.runtime.cards import ModelCard, get_network_names, read_card


@dataclass(frozen=True)
class TrainedModel:
    """A loaded model file and its card."""

    network: torch.nn.Module  # float32 at any stored precision; a container if the card lists several networks
    card: ModelCard

    @property
    def networks(self) -> dict[str, torch.nn.Module]:
        """The model's networks by name."""
        if "networks" not in self.card:
            return {self.card["name"]: self.network}
        return dict(zip(get_network_names(self.card), self.network.children(), strict=True))


@functools.cache
def load_bundled_model(name: str, device: torch.device) -> TrainedModel:
    """Return the bundled model `name`, such as "liver-residual", on `device`. The result is cached."""
    return read_model(MODELS_DIRECTORY / f"{name}.pt", device)


def read_model(path: Path | str, device: torch.device, job: str | None = None) -> TrainedModel:
    """Return the model at `path` on `device`; see `read_card` for `job` and the errors.

    The file is read on every call, because training may have replaced it.
    """
    card, content = read_card(Path(path), job)
    return TrainedModel(_deserialize_network(content, device), card)


@functools.lru_cache(maxsize=4)
def _deserialize_network(content: bytes, device: torch.device) -> torch.nn.Module:
    network: torch.nn.Module = torchscript.load(io.BytesIO(content), map_location=device).float().eval()
    if device.type == "cuda":
        torchscript.remove_batch_duplication(network)
    return network
