"""What memory beyond the least that a run needs would buy it, by the rules that the run itself follows."""

import math

from regraft.engine.memory import DEFAULT_SHARE
from regraft.tools.plan import estimate
from regraft.tools.plan.estimate import Job
from regraft.trainers import TRAINERS


def gains(job: Job, peak: int, gpu_bytes: int | None) -> dict[str, int | None] | None:
    """At the default share. `peak` has all that is on the GPU without spare memory. None if none is used."""
    if job.settings.use_cpu or TRAINERS[job.trainer].spare_memory is None:
        return None
    sizes, tokens, passes = estimate.passes_of(job)
    token = sizes.pass_bytes(sizes.layer_bytes, with_gradients=True, keeps_all=True)

    def gpu_for(spare: int) -> int:
        return peak + math.ceil(spare / DEFAULT_SHARE)

    keeping = (sizes.layers - 1) * tokens * sizes.layer_bytes
    found: dict[str, int | None] = {
        "layers": sizes.layers,
        "passes": passes,
        "bytes_to_keep_all_layers": gpu_for(keeping) if sizes.checkpoints else None,
        "bytes_to_join_all_passes": gpu_for(passes * tokens * token) if passes > 1 else None,
    }
    if gpu_bytes is None:
        return found | dict.fromkeys(("kept_layers", "joined_passes"))
    spare = int(DEFAULT_SHARE * max(0, gpu_bytes - peak))
    joined = min(passes, sizes.most_tokens(spare, tokens, sizes.layer_bytes, True) // tokens)
    return found | {
        "kept_layers": sizes.kept_layers(spare, joined * tokens, tokens),
        "joined_passes": joined,
    }
