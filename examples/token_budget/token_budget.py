"""A DPO trainer that stops once it has seen a number of completion tokens."""

from trl import DPOTrainer


class BudgetedDPOTrainer(DPOTrainer):
    def __init__(self, *args, budget, **kwargs):
        super().__init__(*args, **kwargs)
        self.budget, self.spent = budget, 0

    def training_step(self, model, inputs, *args, **kwargs):
        self.spent += sum(int(inputs[f"{side}_attention_mask"].sum()) for side in ("chosen", "rejected"))
        if self.spent >= self.budget:
            self.control.should_training_stop = True
        return super().training_step(model, inputs, *args, **kwargs)
