"""Stand-ins under which TRL computes its loss and metrics from scores that are already known."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from packprep.trl.step import Scores


class Replay(nn.Module):
    """A model that gives these outputs, whatever it is asked."""

    is_activation_checkpointing = is_gradient_checkpointing = False
    activation_checkpointing_disable = activation_checkpointing_enable = None
    gradient_checkpointing_disable = gradient_checkpointing_enable = None

    def __init__(self, outputs: Scores, training: bool = False) -> None:
        super().__init__()
        self.outputs, self.training = SimpleNamespace(**outputs), training

    def forward(self, **inputs: Any) -> SimpleNamespace:
        return self.outputs


class Alone:
    """An accelerator with nothing to gather, since the tables hold the scores of all ranks."""

    num_processes = 1
    parallelism_config = None

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def gather(self, values: Tensor) -> Tensor:
        return values

    gather_for_metrics = gather


def completions(mask: Tensor) -> dict[str, Tensor]:
    """TRL's inputs for a table with this mask: a prompt of one token, and then the targets."""
    mask = torch.nn.functional.pad(mask, (1, 0))
    return {"input_ids": torch.zeros_like(mask, dtype=torch.int8), "completion_mask": mask}


def chosen_first(table: Tensor) -> Tensor:
    """Rows c0 r0 c1 r1 become c0 c1 r0 r1, as TRL has them."""
    return torch.cat([table[::2], table[1::2]]) if table.ndim else table
