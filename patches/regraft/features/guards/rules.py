"""Early errors for checkpoints, replies and rollouts that would train wrongly in silence."""

from functools import partial

from regraft.features.entries import on_entry
from regraft.rewriting import ENTRY, Patch, Rule
from regraft.trainers import TRAINERS, grpo
from regraft.trainers.online.spec import OnlineSpec

_GRPO = "trl.GRPOTrainer"
_SCORE, _TOOLS = f"{_GRPO}._generate_and_score_completions", f"{_GRPO}._tool_call_loop"
_DROP_OVERLONG = "idxs_with_tool = [idx for idx, o in zip(idxs_with_tool, overlong, strict=True) if not o]"


_on_entry = partial(on_entry, "guards")


def _observation(era: str, version_range: str, *, takes_blocks: bool) -> Rule:
    return Rule(
        name=f"guards-observation-{era}",
        target=_SCORE,
        version_range=version_range,
        anchor="environment.reset($*_)",
        replacement=f"_regraft.guards.observation(self, $MATCH, takes_blocks={takes_blocks})",
        why="An environment's first reply joins the prompt, where blocks are lost just the same.",
    )


def _unread_blocks(era: str, version_range: str, next_ids: str) -> Rule:
    return Rule(
        name=f"guards-unread-{era}",
        target=_TOOLS,
        version_range=version_range,
        anchor=_DROP_OVERLONG,
        replacement=(
            "_regraft.guards.refuse_unread_blocks("
            f"self, idxs_with_tool, overlong, {next_ids}, prompt_ids, completions)\n$MATCH"
        ),
        why="Only here is it known whether the model will see the reply.",
    )


def _alignment(era: str, version_range: str, mask: str) -> Rule:
    return Rule(
        name=f"guards-alignment-{era}",
        target=f"{_GRPO}._generate",
        version_range=version_range,
        anchor="prompt_lengths = torch.tensor($*_)",
        replacement=(
            f"_regraft.guards.check_rollout(self, len(prompts), prompt_ids, completion_ids, logprobs{mask})"
            "\n$MATCH"
        ),
        why="TRL pads ids, masks and log-probs separately, which hides a short row.",
    )


def _images(
    place: str,
    version_range: str,
    anchor: str,
    why: str,
    target: str = _SCORE,
    inputs: str = "forward_kwargs",
) -> Rule:
    return Rule(
        name=f"guards-images-{place}",
        target=target,
        version_range=version_range,
        anchor=anchor,
        replacement=(
            "_regraft.guards.check_images("
            f"self, prompt_completion_ids, prompt_ids.size(1), images, {inputs})\n$MATCH"
        ),
        why=why,
    )


def _unprocessed_images(spec: OnlineSpec) -> tuple[Rule, Rule]:
    """The batch holds the images as they came, so their sizes are known only when a pass processes them."""
    name, anchor, version_range = spec.name, spec.after_sampling, ">=1.21.0"
    why = "A model that finds no placeholder may ignore the image."
    target = f"trl.{spec.trainer_class}._generate_and_score_completions"
    sizes = Rule(
        name=f"guards-images-{name}-sizes",
        target=f"trl.{spec.trainer_class}._get_per_token_logps_and_entropies",
        version_range=version_range,
        anchor="if images is not None:\n    model_inputs.update(self._get_image_inputs($shown, $ids))",
        replacement=(
            "$MATCH\nif images is not None:\n"
            "    _regraft.guards.check_images(self, $ids, -logits_to_keep, $shown, model_inputs)"
        ),
        why="A row with too few placeholders would take features from the next row's image.",
    )
    return _images(f"{name}-counts", version_range, anchor, why, target, inputs="{}"), sizes


CHECKPOINTS = Patch(
    name="guards-checkpoints",
    why="Refuses a checkpoint of another base model.",
    trainers=tuple(TRAINERS),
    rules=(
        _on_entry(
            "__init__", "identify(self, model)", "The base is identified before it is trained or sharded."
        ),
        _on_entry("train", "before_training(self, resume_from_checkpoint)", "Before any weight is loaded."),
        _on_entry("save_model", "mark(self, output_dir)", "Checkpoints and final models all pass here."),
        Rule(
            name="guards-adapter-source",
            target="peft.PeftModel.load_adapter",
            version_range=">=0.15",
            anchor=ENTRY,
            replacement="_regraft.guards.note_adapter(self, model_id, adapter_name, kwargs)",
            why="A warm start is judged by the marker in the folder that its adapter came from.",
        ),
        Rule(
            name="guards-injected-adapter-source",
            target="transformers.integrations.peft.PeftAdapterMixin.load_adapter",
            version_range=">=4.52",
            anchor=ENTRY,
            replacement="_regraft.guards.note_adapter(self, peft_model_id, adapter_name, adapter_kwargs)",
            why="transformers loads an adapter by itself when it is given an adapter's folder as the model.",
        ),
    ),
)

OPTIONS = Patch(
    name="guards-options",
    why="Refuses a GRPO control that nothing would act on.",
    trainers=tuple(TRAINERS),
    rules=(
        Rule(
            name="guards-foreign-controls",
            target="transformers.Trainer.__init__",
            version_range=">=4.52",
            anchor=ENTRY,
            replacement="_regraft.guards.refuse_controls(self, args)",
            why="Nothing in the other trainers would act on it.",
        ),
        Rule(
            name="guards-unread-controls",
            target="trl.TrlParser.parse_args_and_config",
            version_range=">=0.18.2",
            anchor="output = self.parse_args_into_dataclasses($*_)",
            replacement="_regraft.guards.refuse_unread(self, [*config_remaining_strings, *args])\n$MATCH",
            why="TRL's scripts drop the keys and flags that they do not know.",
        ),
    ),
)

SETTINGS = Patch(
    name="guards-settings",
    why="Warns, before the first step, of settings that waste a run or make it another than stock's.",
    trainers=tuple(TRAINERS),
    rules=(
        Rule(
            name="guards-settings",
            target="transformers.Trainer.train",
            version_range=">=4.52",
            anchor=ENTRY,
            replacement="_regraft.guards.warn_of_settings(self)",
            why="The model, the data and the sampler are final here, and nothing is spent yet.",
        ),
    ),
)

REPLIES = Patch(
    name="guards-replies",
    why="Refuses a tool's or an environment's reply that would lose a block on its way to the model.",
    trainers=("grpo",),
    rules=(
        Rule(
            name="guards-reply-text",
            target=_TOOLS,
            version_range=">=0.26.0,<1.1.0",
            anchor="tool_message = {'role': 'tool', 'name': name, 'content': str(result)}",
            replacement=(
                "tool_message = {'role': 'tool', 'name': name, "
                "'content': _regraft.guards.tool_reply(self, name, result, takes_blocks=False)}"
            ),
            why="str() turns content blocks into their repr.",
        ),
        Rule(
            name="guards-reply-blocks",
            target=_TOOLS,
            version_range=">=1.1.0",
            anchor="result if isinstance(result, list) else str(result)",
            replacement="_regraft.guards.tool_reply(self, name, result, takes_blocks=True)",
            why="A chat template prints or drops the blocks that it does not know.",
        ),
        _unread_blocks("rendered", ">=0.26.0,<0.29.1", "pct_ids"),
        _unread_blocks("appended", ">=0.29.1", "prompt_completion_tool_ids"),
        _observation("text", ">=0.29.0,<1.1.0", takes_blocks=False),
        _observation("blocks", ">=1.1.0", takes_blocks=True),
    ),
)

ROLLOUTS = Patch(
    name="guards-rollouts",
    why="Refuses a rollout whose tokens, masks, log-probs and images do not line up.",
    trainers=("grpo",),
    rules=(
        _images(
            "batch",
            ">=0.24.0,<1.21.0",
            grpo.SPEC.after_sampling,
            "A model that finds no placeholder may ignore the image.",
        ),
        _images(
            "tools",
            ">=1.1.0,<1.21.0",
            "has_mismatch = True",
            "TRL would go on without any of the batch's images.",
        ),
        *_unprocessed_images(grpo.SPEC),
        _alignment("single-turn", ">=0.25.0,<0.26.0", ""),
        _alignment("multi-turn", ">=0.26.0", ", tool_mask"),
        Rule(
            name="guards-next-turn",
            target=_TOOLS,
            version_range=">=0.26.0,<0.29.1",
            anchor="overlong = $_",
            replacement=(
                "_regraft.guards.check_next_turn(self, idxs_with_tool, pct_ids, prompt_ids, completion_ids)"
                "\n$MATCH"
            ),
            why="These releases render and tokenize the sampled turn again, and check only the prompt.",
        ),
    ),
)


def _image_guards(spec: OnlineSpec) -> Patch:
    """For a trainer that samples, but has no tools, environments or `rollout_func`."""
    return Patch(
        name=f"guards-rollouts-{spec.name}",
        why="Refuses a rollout whose tokens and images do not line up.",
        trainers=(spec.name,),
        rules=(
            _images(
                spec.name,
                f"{spec.version_range},<1.21.0",
                spec.after_sampling,
                "A model that finds no placeholder may ignore the image.",
                f"trl.{spec.trainer_class}._generate_and_score_completions",
            ),
            *_unprocessed_images(spec),
        ),
    )


_OTHERS = [spec for spec in TRAINERS.values() if isinstance(spec, OnlineSpec) and spec is not grpo.SPEC]
PATCHES: tuple[Patch, ...] = (CHECKPOINTS, OPTIONS, SETTINGS, REPLIES, ROLLOUTS, *map(_image_guards, _OTHERS))
