"""Every question about a device is answered here. Nothing else asks whether one is a GPU."""

from regraft.engine.devices.abilities import (
    acts_as_gpu,
    has_flash,
    has_pluggable_allocator,
    has_triton,
    has_triton_products,
    is_cuda,
    is_host,
    rounds_float32,
    stands_in,
    synchronize,
    without_cudnn_attention,
)
from regraft.engine.devices.draws import PrivateDraws, TrialDraws, random_rewinder
from regraft.engine.devices.transfers import spare_copies, upload, upload_all
