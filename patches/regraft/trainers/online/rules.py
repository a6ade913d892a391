"""The rules of the trainers that sample. Each fills in its own version ranges."""

from dataclasses import dataclass

from regraft.rewriting import ENTRY, Patch, Rule
from regraft.trainers.shared.rules import fused_call, model_call

LOG_PROBS = "_get_per_token_logps_and_entropies"


@dataclass(frozen=True)
class Rules:
    name: str  # of the trainer
    target: str  # its class

    def logits(self, era: str, method: str, version_range: str, anchor: str, arguments: str) -> Rule:
        hook = f"online.logits({self._whose}, model, logits_to_keep, {arguments})"
        return model_call(f"{self.name}-model{era}", f"{self.target}.{method}", version_range, anchor, hook)

    def fused(self) -> Rule:
        hook = f"online.fused({self._whose}, model, compute_entropy, $*inputs)"
        method = f"{self.target}.{LOG_PROBS}"
        return fused_call(f"{self.name}-model", method, "model", hook, "entropy", "aux_loss")

    def rows_per_pass(self, era: str, method: str, version_range: str, support: str = "None") -> Rule:
        return Rule(
            name=f"{self.name}-rows{era}",
            target=f"{self.target}.{method}",
            version_range=version_range,
            anchor="batch_size or $_",
            replacement="_regraft.online.rows_per_pass("
            f"{self._whose}, model, input_ids, attention_mask, logits_to_keep, $MATCH, {support}, locals())",
            why="Small micro-batches would compute a prompt again for the old policy and the reference.",
        )

    def for_loss(self, era: str, method: str, version_range: str) -> Rule:
        return Rule(
            name=f"{self.name}-loss{era}",
            target=f"{self.target}._compute_loss",
            version_range=version_range,
            anchor=f"self.{method}(model, $*_)",
            replacement="_regraft.online.for_loss(self, inputs, lambda: $MATCH)",
            why="The scorer needs the micro-batch to find rows with no advantage and prompts that recur.",
        )

    def generation(self, era: str, method: str, version_range: str) -> Rule:
        return Rule(
            name=f"{self.name}-generate{era}",
            target=f"{self.target}.{method}",
            version_range=version_range,
            anchor="unwrapped_model.generate($*arguments)",
            replacement=f"_regraft.online.generate({self._whose}, unwrapped_model, $*arguments)",
            hits=None,
            why="Prefill each prompt once, and stop computing rows that have finished.",
        )

    def reward_call(self, era: str, method: str, version_range: str) -> Rule:
        return Rule(
            name=f"{self.name}-reward-model{era}",
            target=f"{self.target}.{method}",
            version_range=version_range,
            anchor="reward_func(**$inputs)",
            replacement=f"_regraft.online.rewards({self._whose}, reward_func, **$inputs)",
            why="Score packed rows with the reward model's own head.",
        )

    def scoring(self, *rules: Rule) -> Patch:
        why = "Drops padding, computes a group's prompt once, and never builds the full logits."
        return Patch(name=self.name, why=why, trainers=(self.name,), rules=rules)

    def rollouts(self, *rules: Rule) -> Patch:
        why = "Samples the same completions with less work."
        return Patch(name=f"{self.name}-rollouts", why=why, trainers=(self.name,), rules=rules)

    def reward_models(self, *rules: Rule) -> Patch:
        why = "Drops padding and computes a group's prompt once in each reward model."
        return Patch(name=f"{self.name}-reward-models", why=why, trainers=(self.name,), rules=rules)

    def regrouping(self, version_range: str) -> Patch:
        return Patch(
            name=f"{self.name}-regroup",
            why="Brings a group's rows into the same micro-batch where that leaves the update unchanged.",
            trainers=(self.name,),
            rules=(
                Rule(
                    name=f"{self.name}-regroup",
                    target=f"{self.target}._prepare_inputs",
                    version_range=version_range,
                    anchor="split_tensor_dict($batch, self.args.steps_per_generation)",
                    replacement="split_tensor_dict("
                    f"_regraft.online.regroup({self._whose}, $batch), self.args.steps_per_generation)",
                    why="TRL's shuffle scatters each group over the micro-batches.",
                ),
                Rule(
                    name=f"{self.name}-ungroup",
                    target=f"{self.target}._prepare_inputs",
                    version_range=version_range,
                    anchor=ENTRY,
                    replacement=f"_regraft.online.before_micro_batch({self._whose})",
                    why="After an interruption, or once the user's code could tell, TRL's order comes back.",
                ),
                Rule(
                    name=f"{self.name}-restate",
                    target=f"{self.target}.compute_loss",
                    version_range=version_range,
                    anchor="self._compute_loss(model, inputs, $*_)",
                    replacement="_regraft.online.logged_as_stock(self, inputs, lambda inputs: $MATCH)",
                    why="Off policy, the logged clip ratios depend on which rows share a micro-batch.",
                ),
            ),
        )

    @property
    def _whose(self) -> str:
        """The first two arguments of most hooks."""
        return f"_regraft.{self.name}.SPEC, self"
