"""The sizes of the Qwen3 models that are timed on a GPU, and predicted without one."""

from dataclasses import dataclass

from regraft.trials import Case


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    queries: int  # the width of all heads together
    mlp: int
    tied: bool  # whether the head is the embedding's own matrix
    keys: int = 1024
    head_size: int = 128
    vocabulary: int = 151936

    @classmethod
    def of(cls, case: Case) -> "Shape":
        """Of a case that `given_to` made."""
        traits, size = case.traits, case.traits["head_dim"]
        queries, keys = size * traits["num_attention_heads"], size * traits["num_key_value_heads"]
        mlp, tied = traits["intermediate_size"], traits["tie_word_embeddings"]
        return cls(case.layers, case.hidden, queries, mlp, tied, keys, size, case.vocabulary)

    def given_to(self, case: Case) -> Case:
        traits = {
            "num_attention_heads": self.queries // self.head_size,
            "num_key_value_heads": self.keys // self.head_size,
            "head_dim": self.head_size,
            "intermediate_size": self.mlp,
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": 40960,
        }
        case = case.but(model_type="qwen3", traits=traits, on_device=True)
        return case.but(layers=self.layers, hidden=self.hidden, vocabulary=self.vocabulary)

    @property
    def layer_weights(self) -> int:
        return self.layers * self.hidden * (2 * self.queries + 2 * self.keys + 3 * self.mlp)

    @property
    def head_weights(self) -> int:
        return self.hidden * self.vocabulary

    @property
    def token_bytes(self) -> int:
        """The bfloat16 weights that decoding reads for each token."""
        return 2 * (self.layer_weights + self.head_weights)

    @property
    def cache_bytes(self) -> int:
        """Of one token's KV cache."""
        return 2 * 2 * self.layers * self.keys

    @property
    def weight_bytes(self) -> int:
        return self.token_bytes + (0 if self.tied else 2 * self.head_weights)


QWEN3 = {
    "0.6B": Shape(28, 1024, 2048, 3072, tied=True),
    "1.7B": Shape(28, 2048, 2048, 6144, tied=True),
    "8B": Shape(36, 4096, 4096, 12288, tied=False),
}
TINY = Shape(
    2, 32, 64, 96, tied=True, keys=32, head_size=16, vocabulary=512
)  # for trying the command anywhere
