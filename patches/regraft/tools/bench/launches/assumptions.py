"""The constants of the prediction for an H100. docs/results/speed.md says where each comes from."""

import itertools
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Assumptions:
    # The host's time for a launch of stock without Hub kernels, with all the Python around it.
    launch_seconds: float = 18e-6  # in training
    decoding_launch_seconds: float = 10.6e-6  # and in any pass without gradients
    # The GPU's time for a kernel, beyond its bytes and its arithmetic.
    kernel_seconds: float = 2e-6
    graph_kernel_seconds: float = 4e-6  # in a decoding graph
    sampling_seconds: float = 0.45e-3  # for each token, in series with vLLM's replay and beside regraft's
    # Each second.
    product_flops: float = 580e12
    attention_flops: float = 300e12
    memory_bytes: float = 2.6e12
    decoding_bytes: float = 2.3e12  # of weights and KV cache

    gpu_bytes: float = 79 * 2**30
    vllm_share: float = 0.3  # of them, when it is colocated
    capture_steps: int = 5  # what a capture and its check cost, in passes without gradients
    vllm_layer_kernels: int = 12

    def extremes(self) -> list["Assumptions"]:
        """Every combination of the ends of `RANGES`."""
        choices = itertools.product(*RANGES.values())
        return [replace(self, **dict(zip(RANGES, ends, strict=True))) for ends in choices]  # type: ignore[arg-type]

    def sentences(self) -> list[str]:
        return [
            f"Without Hub kernels, stock's host takes {self._shown('decoding_launch_seconds', 1e6)} us for a "
            f"launch without gradients and {self._shown('launch_seconds', 1e6)} us in training. Each other "
            "side takes that time for the whole part, times its measured ratio.",
            "A pass takes as long as the slower of the host and the GPU. On the GPU, matmuls run at "
            f"{self._shown('product_flops', 1e-12)} TFLOP/s, attention at "
            f"{self._shown('attention_flops', 1e-12)} TFLOP/s and memory at "
            f"{self._shown('memory_bytes', 1e-12)} TB/s, and each kernel adds "
            f"{self._shown('kernel_seconds', 1e6)} us.",
            f"Decoding reads the weights and the KV cache at {self._shown('decoding_bytes', 1e-12)} TB/s. In "
            f"a CUDA graph each kernel adds {self._shown('graph_kernel_seconds', 1e6)} us, and sampling adds "
            f"{self._shown('sampling_seconds', 1e3)} ms to each replay of vLLM, which has "
            f"{self.vllm_layer_kernels} kernels in a layer.",
            "In regraft the host takes that time while the replay runs. Sampling's kernels and logits count "
            "on the GPU, and a group's prompt is read once. Its one capture in a rollout costs "
            f"{self.capture_steps} passes without gradients.",
            f"regraft spends its default share of what is free of {self.gpu_bytes / 2**30:g} GiB, less "
            f"{self.vllm_share:.0%} with vLLM. Its own rules say which micro-batches are joined, which "
            "layers are not recomputed, and which passes are replayed.",
            "A range covers all combinations of the values in brackets, and the quartiles of the host times.",
        ]

    def _shown(self, name: str, unit: float) -> str:
        ends = " to ".join(f"{end * unit:g}" for end in RANGES.get(name, ()))
        return f"{getattr(self, name) * unit:g}" + (f" ({ends})" if ends else "")


RANGES: dict[str, tuple[float, float]] = {
    "launch_seconds": (15e-6, 21e-6),
    "graph_kernel_seconds": (2e-6, 6e-6),
    "sampling_seconds": (0.4e-3, 0.5e-3),
    "attention_flops": (200e12, 400e12),
}
