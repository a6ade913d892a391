import copy

from datasets import Dataset
from token_budget import BudgetedDPOTrainer
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import DPOConfig

WORDS = ["<pad>", "<eos>", "how", "are", "you", "very", "well", "go", "away"]


def make_tokenizer():
    words = Tokenizer(models.WordLevel({word: place for place, word in enumerate(WORDS)}, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>")


def test_it_learns_and_stops_at_the_budget(tmp_path):
    shape = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(WORDS), **shape))
    pair = {"prompt": "how are you", "chosen": " very well", "rejected": " go away"}
    trainer = BudgetedDPOTrainer(
        model=model,
        ref_model=copy.deepcopy(model),
        processing_class=make_tokenizer(),
        train_dataset=Dataset.from_list([pair] * 40),
        budget=48,  # four steps of two pairs, each with six tokens
        args=DPOConfig(
            output_dir=str(tmp_path),
            per_device_train_batch_size=2,
            learning_rate=1e-2,
            logging_steps=1,
            use_cpu=True,
            bf16=False,
            report_to=[],
        ),
    )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert (len(losses), trainer.spent) == (4, 48)
    assert losses[-1] < losses[0]
