"""The rows of a call of `generate`, with their pictures and token types."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from regraft.engine import devices
from regraft.engine.media import pictures, spelling


class Prompts:
    """Raises Unsupported where tokens and pictures cannot be matched."""

    def __init__(self, language_model: Any, inputs: dict[str, Any]) -> None:
        self.ids, self.mask = inputs["input_ids"], inputs["attention_mask"]
        self.starts = (self.mask == 0).sum(1).cpu().numpy()  # each row's first column
        self.spelling = spelling.read(language_model, self.ids, self.mask, inputs)
        self.token_types = {name: inputs[name] for name in self.spelling.marks}

    def distinct(self) -> tuple[np.ndarray, np.ndarray]:
        """One row for each different prompt, and for every row the place of its equal among those."""
        rows = np.column_stack([self.starts, self.spelling.letters])
        _, firsts, places = np.unique(rows, axis=0, return_index=True, return_inverse=True)
        return firsts, places.ravel()

    def sharing_a_picture(self) -> list[int]:
        """Two different prompts that show the same picture, or one that shows it twice; else none."""
        showing: dict[pictures.Picture, int] = {}
        for row in self.distinct()[0] if self.spelling.pictures else ():
            for picture in self.spelling.shown(self.spelling.letters[row]):
                if picture in showing:
                    return [showing[picture], row]
                showing[picture] = row
        return []

    def of(self, rows: Sequence[int] | np.ndarray) -> dict[str, Tensor]:
        """What `generate` would be given for these rows alone."""
        index = devices.upload(np.asarray(rows), self.ids.device)
        tables = {"input_ids": self.ids, "attention_mask": self.mask, **self.token_types}
        shown = self.spelling.shown(self.spelling.letters[rows])
        images = pictures.joined(shown) if shown else self.spelling.empty
        return {name: table[index] for name, table in tables.items()} | images
