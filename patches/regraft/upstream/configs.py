"""Views of the trainers' configs, as `trainer.args`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Protocol

from regraft.upstream.views import VersionRange, view

if TYPE_CHECKING:
    import torch


@view("transformers.TrainingArguments")
class Args(Protocol):
    output_dir: str
    seed: int
    per_device_train_batch_size: int
    gradient_accumulation_steps: int
    optim: object
    device: "torch.device"
    bf16: bool
    fp16: bool
    tf32: bool | None
    use_liger_kernel: bool
    should_save: bool
    save_only_model: bool
    get_process_log_level: Callable[[], int]


@view("trl.GRPOConfig", "trl.RLOOConfig")
class OnlineArgs(Args, Protocol):
    steps_per_generation: int
    num_iterations: int
    use_vllm: bool


@view("trl.GRPOConfig")
class GRPOArgs(OnlineArgs, Protocol):
    model_init_kwargs: dict[str, object] | str | None
    temperature: float
    generation_kwargs: Annotated[dict[str, object] | None, VersionRange(">=0.19.0")]
    beta: float
    loss_type: str
    scale_rewards: str | bool
    sync_ref_model: bool
    multi_objective_aggregation: Annotated[str, VersionRange(">=0.27.0")]
    off_policy_mask_threshold: Annotated[float | None, VersionRange(">=0.27.0")]
    cast_lm_head_to_fp32: Annotated[bool, VersionRange(">=0.25.0")]
    use_liger_loss: Annotated[bool, VersionRange("<0.28.0")]

    vllm_mode: str
    vllm_tensor_parallel_size: int
    vllm_enable_sleep_mode: Annotated[bool, VersionRange(">=0.23.0")]
    vllm_importance_sampling_correction: Annotated[bool, VersionRange(">=0.23.0")]
    vllm_importance_sampling_cap: Annotated[float | None, VersionRange(">=0.23.0")]
    vllm_importance_sampling_mode: Annotated[str, VersionRange(">=0.26.0")]
    vllm_importance_sampling_clip_min: Annotated[float | None, VersionRange(">=1.6.0")]
    vllm_importance_sampling_clip_max: Annotated[float | None, VersionRange(">=1.6.0")]


@view("trl.DPOConfig")
class DPOArgs(Args, Protocol):
    loss_type: str | list[str]
    max_length: int | None
    truncation_mode: str
    use_liger_loss: Annotated[bool, VersionRange(">=0.19.0,<0.28.0")]


@view("trl.KTOConfig")
class KTOArgs(Args, Protocol):
    use_liger_loss: Annotated[bool, VersionRange("<0.28.0")]


@view("trl.SFTConfig")
class SFTArgs(Args, Protocol):
    loss_type: str
