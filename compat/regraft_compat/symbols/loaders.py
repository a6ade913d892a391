"""What transformers and PEFT decide from a checkpoint's files, and their source therefore does not say."""

import re

_TOKENIZER = "transformers.PreTrainedTokenizerBase"
_MODEL = "transformers.PreTrainedModel"
_CONFIG = "transformers.PretrainedConfig"
_LOADS = {
    "AutoTokenizer": _TOKENIZER,
    "AutoConfig": _CONFIG,
    "AutoProcessor": "transformers.ProcessorMixin",
    "AutoImageProcessor": "transformers.BaseImageProcessor",
    "AutoFeatureExtractor": "transformers.FeatureExtractionMixin",
}
# An instance of a base class is really one of a subclass, and has what any of these has.
_TYPICAL = {
    "PreTrainedTokenizerBase": ("PreTrainedTokenizerFast", "PreTrainedTokenizer"),
    "PreTrainedModel": ("LlamaForCausalLM",),
    "PretrainedConfig": ("LlamaConfig", "BertConfig", "BartConfig"),
    "PreTrainedConfig": ("LlamaConfig", "BertConfig", "BartConfig"),
}
_LOADED_FROM_FILES = re.compile(
    r"transformers\.([\w.]*\.)?(\w*Config|\w*Tokenizer(Base|Fast)?|PreTrainedModel)"
)


def loaded_by(cls: str) -> str | None:
    """The class, or a base of the class, of what `cls.from_pretrained` returns."""
    package, name = cls.partition(".")[0], cls.rpartition(".")[2]
    if not name.startswith("Auto"):
        return cls
    if package == "peft":
        return "peft.PeftModel"
    if package != "transformers":
        return cls
    return _MODEL if name.startswith("AutoModel") else _LOADS.get(name)


def takes_attributes_from_files(cls: str) -> bool:
    return bool(_LOADED_FROM_FILES.fullmatch(cls))


def typical_subclasses(cls: str) -> list[str]:
    return [f"transformers.{name}" for name in _TYPICAL.get(cls.rpartition(".")[2], ())]


def further_readers(cls: str, method: str) -> list[str]:
    """What else gets the keywords of a loader."""
    if method not in ("from_pretrained", "from_config") or not cls.startswith("transformers."):
        return []
    loaded = loaded_by(cls) or cls
    if loaded == _MODEL or ".modeling_" in cls:
        return [f"{_MODEL}.from_pretrained", f"{_CONFIG}.from_pretrained", *typical_subclasses(_CONFIG)]
    if "Processor" in loaded:
        parts = ("ProcessorMixin", "AutoImageProcessor", "AutoTokenizer")
        return [f"transformers.{name}.from_pretrained" for name in parts]
    return [f"{loaded}.from_pretrained", loaded, *typical_subclasses(loaded)]
