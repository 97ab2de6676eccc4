"""Says how to compute any tile of a head's logits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.functional import linear

Combine = Callable[[Sequence[Tensor], Sequence[Tensor]], Tensor]


def only_product(products: Sequence[Tensor], vectors: Sequence[Tensor]) -> Tensor:
    return products[0]


class Formula(NamedTuple):
    """The logits are `combine(products, vectors)`, where each product is `linear(input, weight, bias)`.

    A plain head has one product, and one with LoRA has two.
    """

    inputs: tuple[Tensor, ...]
    """Each `[..., width]`, with a row for each token."""
    weights: tuple[Tensor, ...]
    """Each `[vocabulary, width]`."""
    biases: tuple[Tensor | None, ...]
    vectors: tuple[Tensor, ...] = ()
    """Each `[vocabulary]`."""
    combine: Combine = only_product
    """It works element by element."""

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.inputs[0].shape[:-1], len(self.weights[0])

    @property
    def tensors(self) -> tuple[Any, ...]:
        return *self.inputs, *self.weights, *self.biases, *self.vectors

    def with_tensors(self, tensors: Sequence[Any]) -> Formula:
        n = len(self.inputs)
        inputs, weights, biases = (tuple(tensors[start : start + n]) for start in (0, n, 2 * n))
        return Formula(inputs, weights, biases, tuple(tensors[3 * n :]), self.combine)

    def joined(self, other: Formula) -> Formula:
        """The tensors of both. It still has to be given a `combine`."""
        inputs, weights = self.inputs + other.inputs, self.weights + other.weights
        return Formula(inputs, weights, self.biases + other.biases, self.vectors + other.vectors)

    def detached(self) -> Formula:
        return self.with_tensors([None if x is None else x.detach() for x in self.tensors])

    def for_tokens(self, choose: Callable[[Tensor], Tensor]) -> Formula:
        return self._replace(inputs=tuple(map(choose, self.inputs)))

    def for_words(self, words: slice) -> Formula:
        """Some columns of the logits."""
        if words == slice(None):
            return self
        per_word = self.tensors[len(self.inputs) :]
        return self.with_tensors([*self.inputs, *(None if x is None else x[words] for x in per_word)])

    def products(self) -> list[Tensor]:
        return list(map(linear, self.inputs, self.weights, self.biases))

    def logits(self) -> Tensor:
        return self.combine(self.products(), self.vectors)
