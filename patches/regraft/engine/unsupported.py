from collections.abc import Sequence


class Unsupported(Exception):
    """This call has to run the model's own code. The message says why."""


def require_shape(found: Sequence[int], wanted: Sequence[int]) -> None:
    """Call it before indexing what a model has made: on CUDA, an index out of range ends the process."""
    if tuple(found) != tuple(wanted):
        raise Unsupported("one of its layers does not give one result for each token")
