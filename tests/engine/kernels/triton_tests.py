"""Where the tests of Triton kernels run."""

import os

import pytest
import torch

compiles = pytest.mark.skipif(os.getenv("TRITON_INTERPRET") == "1", reason="the interpreter compiles nothing")


def on_a_gpu(test):
    """A real one if there is one. The simulated one runs the kernels under Triton's interpreter."""
    return test if torch.cuda.is_available() else pytest.mark.gpu(test)
