"""Adam or AdamW, with sparse updates of item tables and an exponential moving average of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from dbvae_lib.engine.layers import ItemTable

OptimizerName = Literal["adamw", "adam"]


class Optimizer:
    """A step skips the weights that have no gradient, and the rows of an `ItemTable` that were not looked up.

    With `sparse_tables`, item tables are excluded from the moving average, which would read all their rows.
    """

    def __init__(
        self,
        network: nn.Module,
        weight_decay: float,
        average_decay: float,
        sparse_tables: bool = False,
        name: OptimizerName = "adamw",
    ) -> None:
        self.weight_decay, self.average_decay, self.name = weight_decay, average_decay, name
        self.weights = list(network.parameters())
        self._tables: dict[Tensor, ItemTable] = {
            module.weight: module for module in network.modules() if isinstance(module, ItemTable)
        }
        self.averaged_weights = [
            weight for weight in self.weights if average_decay and not (sparse_tables and weight in self._tables)
        ]
        self.state = {
            "first_moments": [torch.zeros_like(weight) for weight in self.weights],
            "second_moments": [torch.zeros_like(weight) for weight in self.weights],
            "step_counts": [weight.new_zeros(()) for weight in self.weights],
            "averages": [weight.detach().clone() for weight in self.averaged_weights],
        }

    @torch.no_grad()
    def step(self, learning_rate: float | Tensor) -> None:
        updates, write_backs = [], []
        for weight, first_moment, second_moment, step_count in zip(
            self.weights,
            self.state["first_moments"],
            self.state["second_moments"],
            self.state["step_counts"],
            strict=True,
        ):
            full_tensors: tuple[Tensor, ...] = weight, first_moment, second_moment
            tensors = full_tensors
            if lookup := self._pop_lookup(weight):
                items, rows = lookup
                tensors = rows, first_moment.index_select(0, items), second_moment.index_select(0, items)
                write_backs += [(target, items, source) for target, source in zip(full_tensors, tensors, strict=True)]
            gradient, tensors[0].grad = tensors[0].grad, None
            if gradient is not None:
                updates.append((tensors[0], gradient, tensors[1], tensors[2], step_count))
        weights, gradients, first_moments, second_moments, step_counts = map(list, zip(*updates, strict=True))
        adam(
            weights,
            gradients,
            first_moments,
            second_moments,
            [],
            step_counts,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.999,
            lr=learning_rate,
            decoupled_weight_decay=self.name == "adamw",
            weight_decay=self.weight_decay,
            eps=1e-8,
            maximize=False,
        )
        for target, items, source in write_backs:
            target.index_copy_(0, items, source)

    def _pop_lookup(self, weight: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return the one lookup that holds a table's whole gradient. Otherwise accumulate all into `weight.grad`."""
        if weight not in self._tables:
            return None
        table = self._tables[weight]
        lookups, table.lookups = [(items, rows) for items, rows in table.lookups if rows.grad is not None], []
        if len(lookups) == 1 and weight.grad is None:
            return lookups[0]
        for items, rows in lookups:
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            weight.grad = gradient.index_add_(0, items, rows.grad)  # type: ignore[arg-type]
        return None

    @torch.no_grad()
    def update_average(self, step_count: int) -> None:
        """Update the moving average as if the weights had had their current values for `step_count` steps."""
        if self.averaged_weights:
            fraction = 1 - self.average_decay**step_count
            torch._foreach_lerp_(self.state["averages"], list(self.averaged_weights), fraction)

    @contextmanager
    def use_average(self) -> Iterator[None]:
        """Temporarily replace the network's weights by their moving average."""
        originals = [weight.data for weight in self.averaged_weights]
        for weight, average in zip(self.averaged_weights, self.state["averages"], strict=True):
            weight.data = average
        try:
            yield
        finally:
            for weight, original in zip(self.averaged_weights, originals, strict=True):
                weight.data = original
