"""A buffer of informative groups that take the place of uniform ones."""

import random
from collections import deque
from collections.abc import Iterable

from regraft.features.controls.sampling import Group, is_informative, is_uniform


class ReplayBuffer:
    """The newest `size` informative groups. Their rows keep the log-probs of the policy that sampled them."""

    def __init__(self, size: int, groups: Iterable[Group] = ()) -> None:
        self.groups = deque(groups, maxlen=size)

    def exchange(self, groups: list[Group], seed: str) -> int:
        """Replace uniform groups with distinct stored ones, store the new, and count the replaced."""
        new = list(filter(is_informative, groups))
        gaps = [index for index, group in enumerate(groups) if is_uniform(group)]
        picks = random.Random(seed).sample(range(len(self.groups)), min(len(gaps), len(self.groups)))
        for gap, pick in zip(gaps, picks, strict=False):
            groups[gap] = self.groups[pick]
        self.groups.extend(new)
        return len(picks)
