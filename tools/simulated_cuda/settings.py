"""The description of the device, which reaches every process through one environment variable."""

import json
import os
from dataclasses import asdict, dataclass
from itertools import takewhile

VARIABLE = "SIMULATED_CUDA"
MOST_GPUS = 16  # as in native/device.h


@dataclass(frozen=True)
class Settings:
    gpus: int
    major: int
    minor: int
    memory: int  # of each GPU, in bytes
    kernels: str  # what runs in place of a Triton kernel: "interpreter" or "reference"
    cache: str  # the folder of compiled libraries

    def as_text(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def of_this_process(cls) -> "Settings":
        """With only the GPUs that CUDA_VISIBLE_DEVICES leaves, which may be none."""
        fields = json.loads(os.environ[VARIABLE])
        if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
            known = {str(index) for index in range(fields["gpus"])}
            fields["gpus"] = len(set(takewhile(known.__contains__, map(str.strip, visible.split(",")))))
        return cls(**fields)
