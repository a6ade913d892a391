"""A simulated CUDA device for a CPU build of torch. docs/simulated-cuda.md says what it can show.

A process that runs on the device imports this package as `simulated_cuda`, from whatever folder it is in.
"""

from .counters import Counts, counting, counts
from .library import recover

__all__ = ["Counts", "counting", "counts", "recover"]
