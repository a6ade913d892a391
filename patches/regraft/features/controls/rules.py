"""The points in TRL's GRPO trainer, and under it, at which the controls act."""

from regraft.rewriting import ENTRY, Patch, Rule

_GRPO = "trl.GRPOTrainer"
_SCORE = f"{_GRPO}._generate_and_score_completions"
_TRL, _TRANSFORMERS, _ACCELERATE = ">=0.18.2", ">=4.52", ">=1.7"


def _advantages(era: str, version_range: str, counted: str = "") -> Rule:
    return Rule(
        name=f"controls-advantages-{era}",
        target=_SCORE,
        version_range=version_range,
        anchor="all_process_advantages = advantages.clone()",
        replacement=(
            f"advantages = _regraft.controls.advantages(self, advantages, rewards, rewards_per_func{counted})"
            "\n$MATCH"
        ),
        why="Decoupling and clipping act on all ranks' advantages; the rewards show the uniform groups.",
    )


def _old_logps(era: str, version_range: str, condition: str) -> Rule:
    return Rule(
        name=f"controls-old-logps-{era}",
        target=_SCORE,
        version_range=version_range,
        anchor=condition,
        replacement="$MATCH or _regraft.controls.keeps_old_logps(self)",
        why="A row that is trained on later needs the log-probs of the policy that sampled it.",
    )


def _reference(era: str, target: str, version_range: str, context: str) -> Rule:
    return Rule(
        name=f"controls-reference-{era}",
        target=target,
        version_range=version_range,
        anchor=context,
        replacement="_regraft.controls.as_reference(self) or $MATCH",
        why="With adapters, the moving reference is the policy with its averaged weights.",
    )


def _saved_config(method: str) -> Rule:
    return Rule(
        name=f"controls-config{method.replace('_', '-')}",
        target=f"transformers.Trainer.{method}",
        version_range=_TRANSFORMERS,
        anchor="torch.save(self.args, $path)",
        replacement="_regraft.controls.save_config(self.args, $path)",
        why="training_args.bin holds TRL's own class, so that it loads without regraft.",
    )


def _collective(function: str, arguments: str, owner: str = "utils.operations") -> Rule:
    return Rule(
        name=f"prefetch-{function.replace('_', '-')}",
        target=f"accelerate.{owner}.{function}",
        version_range=_ACCELERATE,
        anchor=ENTRY,
        replacement=(
            "if _regraft.controls.thread.channel:\n"
            f"    return _regraft.controls.thread.channel.{function}({arguments})"
        ),
        why="The prefetch thread must not use the process group that carries the gradients.",
    )


_DISABLE_ADAPTER = "self.accelerator.unwrap_model(self.model).disable_adapter()"

CONTROLS = Patch(
    name="controls",
    why="The options of regraft.GRPOConfig. With all of them off, nothing changes.",
    trainers=("grpo",),
    rules=(
        Rule(
            name="controls-prepare",
            target=f"{_GRPO}.__init__",
            version_range=_TRL,
            anchor=ENTRY,
            replacement="_regraft.controls.prepare(args)",
            why="Settings are checked, and handed to TRL's own fields, before a model is loaded.",
        ),
        Rule(
            name="controls-attach",
            target=f"{_GRPO}.__init__",
            version_range=_TRL,
            anchor="self.beta = args.beta",
            after="super().__init__($*_)",
            replacement="_regraft.controls.attach(self)\n$MATCH",
            why="Here the model and the accelerator exist, and vLLM does not yet.",
        ),
        Rule(
            name="controls-attach-reference",
            target=f"{_GRPO}.__init__",
            version_range=_TRL,
            anchor="self._total_train_tokens = 0",
            after="self.ref_model = None",
            replacement="$MATCH\n_regraft.controls.attach_reference(self)",
            why="Here the reference model exists, and is not yet wrapped.",
        ),
        Rule(
            name="controls-next-batch",
            target=f"{_GRPO}._prepare_inputs",
            version_range=_TRL,
            anchor="self._generate_and_score_completions(generation_batch)",
            replacement="_regraft.controls.next_batch(self, generation_batch)",
            hits=2,
            why="Groups are deferred, refilled, replayed or skipped before TRL shuffles their rows.",
        ),
        _advantages("plain", ">=0.18.2,<0.26.0", ", completion_ids_list"),
        _advantages("tools", ">=0.26.0,<1.9.0", ", completion_ids_list, tool_mask_list"),
        _advantages("masked", ">=1.9.0"),
        _old_logps("iterations", ">=0.18.2,<0.20.0", "self.num_iterations > 1"),
        _old_logps("aligned", ">=0.20.0", "self.args.gradient_accumulation_steps % generate_every != 0"),
        Rule(
            name="controls-sampler-logps",
            target=_SCORE,
            version_range=">=0.23.0,<0.27.0",
            anchor="return output",
            replacement=(
                "return _regraft.controls.with_sampler_logps("
                "self, output, sampling_per_token_logps if self.use_vllm else None)"
            ),
            why="The off-policy mask measures drift from vLLM's log-probs, which these releases drop.",
        ),
        Rule(
            name="controls-loss",
            target=f"{_GRPO}._compute_loss",
            version_range=_TRL,
            anchor="if self.beta != 0.0:\n    per_token_loss = per_token_loss + self.beta * per_token_kl",
            replacement=(
                "per_token_loss = _regraft.controls.policy_term("
                "self, inputs, per_token_loss, per_token_logps, old_per_token_logps)\n"
                "$MATCH\n"
                "per_token_loss = _regraft.controls.whole_loss(self, inputs, per_token_loss)"
            ),
            why="Off-policy factors weigh the policy term alone; skipping a group covers its KL term too.",
        ),
        Rule(
            name="controls-masked-kl",
            target=f"{_GRPO}._compute_loss",
            version_range=">=0.19.0",
            anchor="inputs['ref_per_token_logps']",
            replacement="_regraft.controls.reference_logps(self, inputs, $MATCH, per_token_logps)",
            why="A mask cannot remove an infinite KL term, which skipped or padded tokens could have.",
        ),
        _reference("in-loss", f"{_GRPO}._compute_loss", ">=0.18.2,<0.19.0", _DISABLE_ADAPTER),
        _reference("disabled", _SCORE, ">=0.19.0,<0.27.0", _DISABLE_ADAPTER),
        _reference("named", _SCORE, ">=0.27.0", "use_adapter($*_)"),
        Rule(
            name="controls-training",
            target="transformers.Trainer.train",
            version_range=_TRANSFORMERS,
            anchor="find_executable_batch_size($*_)",
            replacement="_regraft.controls.supervised(self, $MATCH, resume_from_checkpoint)",
            why="State is restored before the loop, and the prefetch thread stops however the loop ends.",
        ),
        Rule(
            name="controls-checkpoint",
            target="transformers.Trainer._save_checkpoint",
            version_range=_TRANSFORMERS,
            anchor="output_dir = os.path.join(run_dir, checkpoint_folder)",
            replacement="$MATCH\n_regraft.controls.save_state(self, output_dir)",
            why="Buffers, queues and averages are on disk before older checkpoints are deleted.",
        ),
        _saved_config("_save"),
        _saved_config("_push_from_checkpoint"),
    ),
)

PREFETCH = Patch(
    name="controls-prefetch",
    why="What async_grpo_prefetch needs besides: the coming prompts, and collectives of its own.",
    trainers=("grpo",),
    rules=(
        Rule(
            name="prefetch-launch",
            target=f"{_GRPO}._prepare_inputs",
            version_range=_TRL,
            anchor="inputs = self._buffered_inputs[$_]",
            replacement="$MATCH\n_regraft.controls.before_micro_batch(self)",
            why="Sampling starts one optimizer step before its batch is due.",
        ),
        Rule(
            name="prefetch-look-ahead",
            target="transformers.Trainer.get_batch_samples",
            version_range=_TRANSFORMERS,
            anchor=ENTRY,
            replacement="epoch_iterator = _regraft.controls.look_ahead(self, epoch_iterator)",
            why="The next batch's prompts are read early, in the loader's own order.",
        ),
        _collective("gather", "tensor"),
        _collective("gather_object", "object"),
        _collective("broadcast_object_list", "object_list, from_process"),
        _collective("wait_for_everyone", "", "state.PartialState"),  # in TRL's sync of an adapter to vLLM
    ),
)

PARSER = Patch(
    name="controls-parser",
    why="Reads the controls from a config file and from the command line.",
    trainers=("grpo",),
    rules=(
        Rule(
            name="controls-parser",
            target="trl.TrlParser.__init__",
            version_range=_TRL,
            anchor=ENTRY,
            replacement="dataclass_types = _regraft.controls.with_controls(dataclass_types)",
            why="TRL's scripts name TRL's own config, which has no such fields.",
        ),
    ),
)

PATCHES: tuple[Patch, ...] = (CONTROLS, PREFETCH, PARSER)
