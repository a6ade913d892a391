"""Keywords for vLLM's `LLM` that TRL does not pass."""

from regraft.core import caps
from regraft.upstream import releases


def options(vllm_version: str, *, sleeps: bool, float16: bool) -> dict[str, object]:
    chosen: dict[str, object] = {"dtype": "float16"} if float16 else {}
    if sleeps and caps.within(vllm_version, releases.VLLM_SLEEP_SPLITS_CACHE):
        chosen["mm_processor_cache_gb"] = 0  # its older name, disable_mm_preprocessor_cache, went in 0.13.0
    return chosen
