"""Sees whether a loss compares the samples of a batch with each other, as a contrastive one does.

Such a loss is another objective on a smaller micro-batch.
"""

from __future__ import annotations

from typing import Any

from .. import device
from ..context import Probe
from ..training.dtypes import graph_nodes

_MOST_NODES = 20_000
_PRODUCTS = ("MmBackward", "CdistBackward", "EuclideanDistBackward")
_FEWEST_LABELS = 4  # fewer can be 0, 1, 2 by chance


class SampleMixing:
    """Looks at the graphs of the first step, in an attempt whose micro-batch was made smaller."""

    def __init__(self, probe: Probe, micro_batch: int) -> None:
        self._probe = probe
        self._size = micro_batch
        self._compares = self._has_batch_norm = False
        self._diagonals: list[int] = []  # for each backward pass, the labels that counted 0, 1, 2
        probe.events.micro_batch.listen(self._look)
        probe.events.describe.listen(self._describe)
        probe.events.first_update.listen(lambda: probe.events.micro_batch.remove(self._look))

    def _look(self, loss: Any) -> None:
        nodes = list(graph_nodes(loss, _MOST_NODES))
        self._compares |= any(map(self._is_product_of_samples, nodes))
        self._has_batch_norm |= any(map(_is_training_batch_norm, nodes))
        self._diagonals.append(max(map(_diagonal_labels, nodes), default=0))

    def _is_product_of_samples(self, node: Any) -> bool:
        """Looks for a product of two activations, with a row and a column for each sample."""
        if not node.name().startswith(_PRODUCTS):
            return False
        shape = node._input_metadata[0].shape
        is_square = len(shape) == 2 and not any(each % self._size for each in shape)
        operands = [operand for operand, _ in node.next_functions]
        return is_square and all(each is not None and _takes_data(each) for each in operands)

    def _describe(self, setup: dict[str, Any]) -> None:
        is_diagonal = all(self._diagonals) and sum(self._diagonals) >= _FEWEST_LABELS
        setup.update(
            compares_samples=self._compares or is_diagonal, has_batch_norm=self._has_batch_norm
        )


def _takes_data(root: Any) -> bool:
    """Tells whether a layer on the way to it was given a batch.

    A function of weights alone was not.
    """
    queue = [root]
    seen = {root}
    for node in queue:
        inputs = [each for each, _ in node.next_functions]
        name = node.name()
        is_first_layer = name.startswith(("MmBackward", "AddmmBackward")) and None in inputs[-2:]
        if is_first_layer or name.startswith(("Embedding", "Convolution")):
            return True
        queue += [each for each in inputs if each is not None and each not in seen]
        seen.update(inputs)
    return False


def _diagonal_labels(node: Any) -> int:
    """Counts how many labels a cross-entropy has, if each row's is that sample's own column."""
    if not node.name().startswith("NllLossBackward") or node._raw_saved_target.unpack_hook:
        return 0
    labels = node._saved_target
    count = labels.numel()
    columns = node._saved_self.shape[-1]
    if count < 2 or columns % count:
        return 0
    values = device.read([labels], "int64")
    return count if values == list(range(values[0], values[0] + count)) else 0


def _is_training_batch_norm(node: Any) -> bool:
    return "BatchNorm" in node.name() and getattr(node, "_saved_training", True)
