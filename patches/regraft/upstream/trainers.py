"""Views of the trainers, and of what holds vLLM for them."""

from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Annotated, Any, Protocol

from regraft.upstream.configs import Args, DPOArgs, GRPOArgs, KTOArgs, OnlineArgs, SFTArgs
from regraft.upstream.views import VersionRange, view

if TYPE_CHECKING:
    from accelerate import Accelerator
    from datasets import Dataset, IterableDataset
    from torch import Tensor
    from transformers import (
        GenerationConfig,
        PreTrainedModel,
        PreTrainedTokenizerBase,
        ProcessorMixin,
        TrainerCallback,
        TrainerState,
    )
    from transformers.trainer_callback import CallbackHandler
    from vllm import LLM

Inputs = dict[str, Any]  # a batch or a micro-batch as TRL holds it: padded tensors by name

_GENERATION, _BEFORE_GENERATION = (
    VersionRange(">=0.28.0"),
    VersionRange("<0.28.0"),
)  # VLLMGeneration took vLLM over


class VLLMClient(Protocol):
    """TRL's client of a vLLM server."""

    update_named_param: Callable[[str, "Tensor"], None]
    reset_prefix_cache: Callable[[], None]


@view("transformers.Trainer")
class Trainer(Protocol):
    args: Args
    model: "PreTrainedModel"
    model_wrapped: "PreTrainedModel"
    accelerator: "Accelerator"
    state: "TrainerState"
    processing_class: "PreTrainedTokenizerBase | ProcessorMixin"
    train_dataset: "Dataset | IterableDataset"
    callback_handler: "CallbackHandler"
    is_fsdp_enabled: bool
    compute_loss_func: Callable[..., "Tensor"] | None
    label_smoother: object

    add_callback: Callable[["TrainerCallback"], None]
    remove_callback: Callable[["TrainerCallback"], None]
    train: Callable[..., object]
    evaluate: Callable[[], dict[str, float]]
    training_step: Callable[..., "Tensor"]
    compute_loss_context_manager: Callable[[], AbstractContextManager[object]]


@view("trl.GRPOTrainer", "trl.RLOOTrainer", "trl.DPOTrainer", "trl.KTOTrainer")
class TrainerWithReference(Trainer, Protocol):
    ref_model: "PreTrainedModel | None"


@view("trl.SFTTrainer")
class SFTTrainer(Trainer, Protocol):
    args: SFTArgs


@view("trl.DPOTrainer")
class DPOTrainer(TrainerWithReference, Protocol):
    args: DPOArgs
    padding_free: bool
    use_weighting: bool


@view("trl.KTOTrainer")
class KTOTrainer(TrainerWithReference, Protocol):
    args: KTOArgs
    loss_type: str
    calculate_KL: bool
    label_pad_token_id: Annotated[int, VersionRange("<0.28.0")]


@view("trl.GRPOTrainer", "trl.RLOOTrainer")
class OnlineTrainer(TrainerWithReference, Protocol):
    args: OnlineArgs
    generation_config: "GenerationConfig"  # only without vLLM
    num_generations: int
    num_iterations: int
    temperature: float
    aux_loss_enabled: Annotated[bool, VersionRange(">=1.7.0")]
    pad_to_multiple_of: Annotated[int | None, VersionRange(">=1.0.0")]
    _get_image_inputs: Annotated[Callable[[Sequence[object], "Tensor"], Inputs], VersionRange(">=1.21.0")]
    _step: int
    _buffered_inputs: list[Inputs]  # None before the first generation
    _metrics: dict[str, dict[str, list[float]]]


@view("trl.GRPOTrainer")
class GRPOTrainer(OnlineTrainer, Protocol):
    args: GRPOArgs

    # Sampling
    num_generations_eval: Annotated[int, VersionRange(">=0.26.0")]
    max_completion_length: int | None
    reward_weights: "Tensor"
    rollout_func: Annotated[Callable[..., object], VersionRange(">=0.25.0")]
    tools: Annotated[list[Callable[..., object]], VersionRange(">=0.26.0")]
    environments: Annotated[list[object] | None, VersionRange(">=0.29.0")]
    _environment_pool: Annotated[object, VersionRange(">=1.8.0")]
    _generate_and_score_completions: Callable[[list[dict[str, Any]]], Inputs]

    # The loss
    loss_type: str
    beta: float
    epsilon_high: float
    top_entropy_quantile: Annotated[float, VersionRange(">=0.20.0")]
    _entropy_bonus_enabled: Annotated[bool, VersionRange(">=1.8.0")]
    _get_per_token_logps: Annotated[Callable[..., "Tensor"], VersionRange("<0.20.0")]
    _get_per_token_logps_and_entropies: Annotated[
        Callable[..., tuple["Tensor", ...]], VersionRange(">=0.20.0")
    ]
    compute_liger_loss: Annotated[Callable[..., "Tensor"], VersionRange("<1.14.0")]

    # What it logs
    _textual_logs: Annotated[dict[str, object], VersionRange("<0.20.0")]
    _logs: Annotated[dict[str, object], VersionRange(">=0.20.0")]
    _pending_metrics: Annotated[dict[str, object], VersionRange(">=1.0.0")]
    _pending_extra_logs: Annotated[dict[str, object], VersionRange(">=1.0.0")]

    # vLLM
    use_vllm: bool
    vllm_mode: str
    _last_loaded_step: int
    vllm_generation: Annotated["VLLMGeneration", _GENERATION]
    llm: Annotated["LLM", _BEFORE_GENERATION]
    vllm_client: Annotated[VLLMClient, _BEFORE_GENERATION]
    _move_model_to_vllm: Annotated[Callable[[], None], _BEFORE_GENERATION]


@view("trl.generation.vllm_generation.VLLMGeneration")
class VLLMGeneration(Protocol):
    model: Annotated["PreTrainedModel", _GENERATION]
    accelerator: Annotated["Accelerator", _GENERATION]
    mode: Annotated[str, _GENERATION]
    enable_sleep_mode: Annotated[bool, _GENERATION]
    llm: Annotated["LLM", _GENERATION]
    vllm_client: Annotated[VLLMClient, _GENERATION]
    sync_weights: Annotated[Callable[[], None], _GENERATION]
    _iter_named_params: Annotated[
        Callable[[], Generator[tuple[str, "Tensor"], None, None]], VersionRange(">=1.11.0")
    ]


VLLMOwner = GRPOTrainer | VLLMGeneration
