"""Give linear layers, MLPs and experts packed tokens in the middle of a padded pass.

This serves a model whose attention cannot take packed tokens. All that mixes tokens runs as in stock, on
stock's rows and masks, so the model need only be causal. The matmuls still see a shared prefix once.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from regraft.core.changes import Override
from regraft.engine.model.wrappers import forward_name, through_recomputation
from regraft.engine.packing.gather import PaddedRows
from regraft.engine.packing.prefix_tree import number_prefixes

Shape = tuple[int, ...]

_WORTH_PACKING = 0.85  # when more of the tokens remain, the copies cost more time and memory than is saved


@dataclass(frozen=True)
class TokenwiseModules:
    """Modules that treat each token by itself, by their names in the language model."""

    by_row: tuple[str, ...]  # these take [rows, width, ...]
    flat: tuple[str, ...]  # these take [rows * width, ...]


class DistinctTokens:
    """Each distinct prefix of some padded rows once, as far as a row has `needed` tokens."""

    def __init__(self, ids: np.ndarray, attended: np.ndarray, needed: np.ndarray) -> None:
        """All are [rows, width]. Left padding is a prefix like any other, because some models read it."""
        real = np.logical_or.accumulate(needed[:, ::-1], axis=1)[:, ::-1]
        sources = np.zeros(ids.shape, np.int64)
        distinct, sources[real] = np.unique(number_prefixes(2 * ids + attended)[real], return_inverse=True)
        self.count, self._shape = len(distinct), ids.shape
        self.pays = 0 < self.count <= _WORTH_PACKING * ids.size
        self._rows_on = functools.cache(lambda device: PaddedRows(sources, real, len(distinct), device))

    def overrides(self, model: nn.Module, modules: TokenwiseModules) -> list[Override]:
        """For one pass. They also hold wherever checkpointing repeats a part of it."""
        by_name: dict[str, list[Override]] = {}
        forms = (
            (modules.by_row, self._shape, (1, self.count)),
            (modules.flat, (math.prod(self._shape),), (self.count,)),
        )
        for names, padded, packed in forms:
            for name in names:
                module = model.get_submodule(name)
                own = getattr(module, forward_name(module))
                by_name[name] = [
                    (module, forward_name(module), functools.partial(self._call, own, padded, packed))
                ]
        return through_recomputation(model, by_name)

    def _call(
        self, forward: Callable, padded: Shape, packed: Shape, /, *args: object, **kwargs: object
    ) -> object:
        """`padded` and `packed` are the sizes with which a tensor that has an entry for each token begins."""
        axes = len(padded)

        def pack(value: Tensor) -> Tensor:
            if value.shape[:axes] != padded:
                return value
            rest = value.shape[axes:]
            return self._rows_on(value.device).pack(value.reshape(*self._shape, *rest)).view(*packed, *rest)

        def unpack(value: Tensor) -> Tensor:
            if value.shape[:axes] != packed:
                return value
            rest = value.shape[axes:]
            return (
                self._rows_on(value.device).unpack(value.reshape(1, self.count, *rest)).view(*padded, *rest)
            )

        args, kwargs = tree_map_only(Tensor, pack, (args, kwargs))
        return tree_map_only(Tensor, unpack, forward(*args, **kwargs))
