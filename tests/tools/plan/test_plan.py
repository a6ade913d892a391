"""`regraft plan`, from folders that hold a config and nothing else."""

import json

import pytest
import transformers
from click.testing import CliRunner

from regraft.trainers import TRAINERS
from regraft_compat.cli import main

GIB = 2**30
WEIGHTS = 7_615_616_512  # of Qwen2.5-7B, whose sizes these are
SIZES = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
SIZES |= {"num_attention_heads": 28, "num_key_value_heads": 4, "tie_word_embeddings": False}
TEACHER = "teacher_model_name_or_path"
LORA = "--set use_peft=true --set dtype=bfloat16"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    transformers.Qwen2Config(**SIZES, torch_dtype="bfloat16").save_pretrained("model")


def run(arguments):
    return CliRunner().invoke(main, ["plan", *arguments.split()])


def plan(arguments):
    result = run(f"model --format json {arguments}")
    assert result.exit_code in (0, 1), result.output
    return json.loads(result.stdout)


def test_full_training_holds_two_models_gradients_and_two_moments():
    found = plan("--trainer dpo --card h100 --prompt-length 8 --completion-length 8")
    assert found["parameters"] == WEIGHTS and found["peak_bytes"] == sum(found["parts"].values())
    parts = [found["parts"][name] for name in ("weights", "reference model", "gradients", "optimizer state")]
    assert parts == [4 * WEIGHTS, 4 * WEIGHTS, 4 * WEIGHTS, 8 * WEIGHTS]
    assert (found["verdict"], found["suggestion"], found["largest_batch_size"]) == ("too big", None, None)
    assert run("model --trainer dpo --card h100").exit_code == 1


def test_it_says_what_more_memory_would_buy_and_on_such_a_gpu_it_is_bought():
    job = f"--trainer dpo {LORA} --set per_device_train_batch_size=2 --set gradient_accumulation_steps=4"
    found = plan(f"{job} --card 24")
    spare = found["spare"]
    assert found["peak_bytes"] < spare["bytes_to_keep_all_layers"] < spare["bytes_to_join_all_passes"]
    assert (spare["passes"], spare["joined_passes"]) == (4, 1) and 1 < spare["kept_layers"] < 28
    for key, joined in (("bytes_to_keep_all_layers", 1), ("bytes_to_join_all_passes", 4)):
        there = plan(f"{job} --card {spare[key] / GIB + 0.01:.2f}")["spare"]
        assert there["joined_passes"] == joined and there["kept_layers"] >= 27
    assert "a step's 4 passes are joined into one. On this GPU, 1" in run(f"model {job} --card 24").output
    assert plan(f"{job} --set use_cpu=true")["spare"] is None


def test_an_adapter_has_the_size_that_peft_gives_it():
    parts = plan(f"--trainer dpo {LORA} --set lora_r=8")["parts"]
    adapter = 28 * 8 * (3584 + 3584 + 3584 + 512)  # on the query and value projections
    assert (parts["weights"], parts["optimizer state"]) == (2 * WEIGHTS + 4 * adapter, 8 * adapter)
    assert "reference model" not in parts


@pytest.mark.parametrize("trainer", ["grpo", "kto"])
def test_settings_that_vary_by_layer_are_read_from_each_layer(trainer):
    if not hasattr(transformers.PretrainedConfig, "per_layer_config"):
        pytest.skip("this transformers has one config for all layers")

    def activations(**last_layer):
        experts = {
            "enable_moe_block": True,
            "num_experts": 8,
            "top_k_experts": 2,
            "moe_intermediate_size": 512,
        }
        config = transformers.AutoConfig.for_model(
            "gemma4_text",
            num_hidden_layers=6,
            per_layer_config={5: {"head_dim": 512} | last_layer},
            **experts,
        )
        config.save_pretrained("model")
        return plan(f"--trainer {trainer} {LORA} --set lora_target_modules=all-linear")["parts"][
            "activations"
        ]

    assert activations() < activations(head_dim=2048)
    assert activations(top_k_experts=8) >= activations()


def test_verdicts_follow_the_card():
    peak = plan(f"--trainer kto {LORA}")["peak_bytes"] / GIB
    verdicts = [
        plan(f"--trainer kto {LORA} --card {share * peak + 1}")["verdict"] for share in (0.99, 1.1, 1.21)
    ]
    assert verdicts == ["too big", "tight", "fits"]


@pytest.mark.sampled(most=2)
@pytest.mark.parametrize("trainer", TRAINERS)
def test_the_suggestions_fit_and_the_next_sizes_do_not(trainer):
    transformers.Qwen2Config(**SIZES | {"num_hidden_layers": 2}).save_pretrained("teacher")
    common = f"--trainer {trainer} {LORA} --card 44 --completion-length 2048 --set {TEACHER}=teacher"

    def verdict(batch, accumulation):
        split = f"--set per_device_train_batch_size={batch} --set gradient_accumulation_steps={accumulation}"
        return plan(f"{common} {split}")["verdict"]

    found = plan(f"{common} --set per_device_train_batch_size=64")
    batch, accumulation = found["suggestion"].values()
    assert batch * accumulation == 64 and verdict(batch, accumulation) == "fits"
    assert verdict(2 * batch, accumulation // 2) != "fits"
    largest = found["largest_batch_size"]
    group = found["settings"]["num_generations"] if TRAINERS[trainer].samples else 1
    assert verdict(largest, 1) == "fits" and verdict(largest + group, 1) != "fits"


def test_a_distillation_file_counts_the_teacher_as_trls_script_loads_it(tmp_path):
    transformers.Qwen2Config(**SIZES | {"num_hidden_layers": 2}).save_pretrained("student")
    text = f"model_name_or_path: student\n{TEACHER}: model\nuse_peft: true\nload_in_4bit: true\n"
    (tmp_path / "run.yaml").write_text(text + "model_init_kwargs: {dtype: bfloat16}\n")
    found = json.loads(run("--config run.yaml --format json").stdout)
    assert (found["trainer"], found["ignored"], found["parts"]["teacher"]) == (
        "distillation",
        {},
        4 * WEIGHTS,
    )
    assert "reference model" not in found["parts"] and found["parts"]["weights"] < WEIGHTS


@pytest.mark.parametrize(
    ("names", "keywords", "least", "most"),
    [
        ("model", "{}", 2, 2),
        ("model", '{"dtype":"float32"}', 4, 4),
        ("model", '{"quantization_config":{"load_in_4bit":true}}', 0.7, 0.8),
        ('{"a":"model","b":"model"}', "{}", 2, 2),  # TRL loads it once
        ('{"a":"model","b":"model"}', '{"b":{"dtype":"float32"}}', 6, 6),
    ],
)
def test_each_teacher_has_its_own_precision(names, keywords, least, most):
    teachers = f"--set {TEACHER}={names} --set teacher_model_init_kwargs={keywords}"
    assert least <= plan(f"--trainer distillation {LORA} {teachers}")["parts"]["teacher"] / WEIGHTS <= most


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("", f"name it with {TEACHER}"),
        (f"--set {TEACHER}=./absent", "cannot read the config of './absent'"),
        (f"--set {TEACHER}=model --set teacher_model_init_kwargs=x", "expected names with their values"),
        (f'--set {TEACHER}=model --set teacher_model_init_kwargs={{"dtype":"int8"}}', "a teacher's dtype"),
    ],
)
def test_a_teacher_that_cannot_be_counted_is_an_error(more, message):
    result = run(f"model --trainer distillation {more}")
    assert result.exit_code == 2 and message in result.stderr


def test_vllm_takes_its_share_in_place_of_the_cache():
    many = f"--trainer grpo {LORA} --card 80 --set gradient_accumulation_steps=64"
    assert plan(many)["parts"]["key-value cache"] >= 512 * 1024 * 28 * 2 * 512 * 2
    parts = plan(f"{many} --set use_vllm=true")["parts"]
    assert parts["vLLM"] == 24 * GIB and "key-value cache" not in parts


def test_a_trl_config_file_is_read_and_set_wins(tmp_path):
    text = "learning_rate: 1e-6\r\nbeta: 1e-3\r\ndtype: auto\r\n"
    text += "max_completion_length: 99\r\nlora_r: 4\r\nfsdp: true\r\n"
    (tmp_path / "run.yaml").write_bytes(text.encode("utf-8-sig"))
    arguments = "--trainer grpo --config run.yaml --set lora_r=2"
    found = plan(arguments)
    assert [found["settings"][name] for name in ("dtype", "beta", "lora_r")] == ["bfloat16", 0.001, 2]
    assert found["completion_length"] == 99 and found["parts"]["reference model"] == 2 * WEIGHTS
    assert "fsdp is ignored" in run(f"model {arguments}").stderr


def test_the_table_gives_the_verdict_and_what_to_set():
    output = run(f"model --trainer dpo {LORA} --card rtx4090 --set per_device_train_batch_size=32").stdout
    assert "On 23.5 GiB: too big." in output and "use per_device_train_batch_size=" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("model --card h9000", "neither a size in GiB nor one of"),
        ("model --card nan", "neither a size in GiB"),
        ("model --set lora_rank=8", "Did you mean lora_r?"),
        ("model --set per_device_train_batch_size=0", "at least 1"),
        ("model --set bf16=maybe", "bf16 must be of type bool"),
        ("model --set optim=galore_adamw", "is not known"),
        ("model --set load_in_4bit=true", "only with use_peft"),
        ("model --set use_vllm=true --set use_cpu=true", "name one with --card"),
        ("model --config list.yaml", "expected names with their values"),
        (".", "cannot read the config of '.'"),
        ("t5", "is an encoder-decoder"),
    ],
)
def test_bad_input_is_named(arguments, message, tmp_path):
    (tmp_path / "list.yaml").write_text("- 1")
    transformers.T5Config().save_pretrained("t5")
    result = run(f"{arguments} --trainer grpo")
    assert result.exit_code == 2 and message in result.stderr


def test_a_config_alone_names_the_model_the_trainer_and_the_lengths(tmp_path):
    text = "model_name_or_path: model\nmax_length: '8192'\nuse_peft: 'yes'\ndesirable_weight: 2\n"
    (tmp_path / "run.yaml").write_text(text + "model_init_kwargs: {dtype: bfloat16, device_map: auto}")
    found = json.loads(run("--config run.yaml --format json").stdout)
    assert (found["trainer"], found["prompt_length"], found["completion_length"]) == ("kto", 4096, 4096)
    assert list(found["ignored"]) == ["model_init_kwargs.device_map"]
    assert (
        found["parts"] == plan(f"--trainer kto {LORA} --prompt-length 4096 --completion-length 4096")["parts"]
    )
    assert plan("--trainer kto --config run.yaml --prompt-length 100")["completion_length"] == 8092
    (tmp_path / "vague.yaml").write_text("model_name_or_path: model")
    assert "choose one with --trainer" in run("--config vague.yaml").stderr


def test_saved_modules_are_trained_whole():
    plain = plan(f"--trainer dpo {LORA}")["parts"]
    parts = plan(f'--trainer dpo {LORA} --set lora_modules_to_save=["lm_head","embed_tokens"]')["parts"]
    tables = 2 * 152064 * 3584
    assert parts["weights"] - plain["weights"] == 2 * tables
    assert parts["optimizer state"] - plain["optimizer state"] == 4 * tables


def test_advice_changes_something_and_holds_when_it_is_taken():
    common = f"--trainer dpo {LORA} --card 22 --prompt-length 4096 --completion-length 4096"
    remedy = plan(common)["remedy"]
    assert remedy["load_in_4bit"] and not {"use_peft", "dtype"} & remedy.keys()
    changes = " ".join(f"--set {name}={value}" for name, value in remedy.items())
    assert plan(f"{common} {changes}")["verdict"] == "fits"
    tight = run(f"model --trainer dpo {LORA} --card 17 --set per_device_train_batch_size=1").stdout
    assert "On 17 GiB: tight." in tight and "No split" not in tight and "load_in_4bit=true" in tight


def test_fused_experts_stay_unquantised_and_other_formats_are_refused():
    sizes = {"num_hidden_layers": 48, "num_attention_heads": 32, "head_dim": 128}  # Qwen3-30B-A3B's
    transformers.Qwen3MoeConfig(**sizes).save_pretrained("model")
    found = plan(
        f"--trainer dpo {LORA} --set lora_target_modules=all-linear --set load_in_4bit=true --card a100-40"
    )
    assert found["verdict"] == "too big" and "54.0 GiB, stay unquantised" in found["notes"][0]
    transformers.Qwen2Config(quantization_config={"quant_method": "awq"}).save_pretrained("model")
    refused = run("model --trainer dpo")
    assert refused.exit_code == 2 and "stored in 'awq'" in refused.stderr


@pytest.mark.parametrize(
    ("options", "vocabulary", "size"),
    [
        (LORA, 8192, 8 * 256 * 8192),
        ("--set bf16=false", 8192, 4 * 256 * 8192),
        (LORA, 151936, 8 * 48 * 151936),
        ("--set bf16=false", 151936, 4 * 256 * 8192),
        ("--set bf16=false --set lora_target_modules=lm_head", 151936, 4 * 48 * 151936),
    ],
)
def test_a_cpus_tile_of_logits_is_counted_with_its_copies(options, vocabulary, size):
    sizes = SIZES | {"hidden_size": 56, "intermediate_size": 64, "num_hidden_layers": 2}
    transformers.Qwen2Config(**sizes | {"vocab_size": vocabulary}).save_pretrained("model")
    options += " --set use_peft=true --set use_cpu=true"
    found = plan(f"--trainer dpo {options} --prompt-length 8 --completion-length 32")
    assert found["parts"]["head"] == size


def test_hybrids_and_vision_models_count_a_shared_prompt_once():
    common = f"--trainer grpo {LORA} --prompt-length 4000 --completion-length 8"
    common += " --set lora_target_modules=all-linear"
    training = f"{common} --set use_vllm=true --set vllm_mode=server"
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "vocab_size": 512}
    hybrid = transformers.Lfm2Config(**sizes, layer_types=["conv", "full_attention"] * 2)
    vision = transformers.Gemma3Config(text_config=sizes, vision_config={"num_hidden_layers": 1})
    for config, note in ((hybrid, "state for each row is not counted"), (vision, "--prompt-length")):
        config.save_pretrained("model")
        shared, apart = (plan(f"{training} --set num_generations={count}") for count in (8, 1))
        assert shared["parts"]["activations"] < apart["parts"]["activations"] / 2
        assert note in " ".join(plan(common)["notes"])


def test_layers_of_several_widths():
    transformers.Gemma4TextConfig().save_pretrained("model")
    assert plan("--trainer grpo --card h200 --set dtype=bfloat16")["peak_bytes"] > 0


SAVED = "use_peft: true\nmax_length: 2048\nlora_target_modules:\n  - q_proj\n"


@pytest.mark.parametrize(
    ("saved", "message"),
    [
        (SAVED.replace("\n", "  \r\n").encode("utf-16"), ""),
        (SAVED.replace("  -", "\t-").encode(), "use spaces"),
        (f"# caf\xe9\n{SAVED}".encode("cp1252"), "save it as UTF-8"),
        (SAVED.replace("max_", "\u200bmax_").encode(), "is not a setting's name"),
        (SAVED.replace("max_", "max-").encode(), "did you mean max_length?"),
    ],
    ids=["utf-16", "tab", "cp1252", "zero width", "dash"],
)
def test_a_file_as_people_save_it_is_read_or_its_fault_is_named(saved, message, tmp_path):
    (tmp_path / "run.yaml").write_bytes(saved)
    result = run("model --trainer dpo --config run.yaml")
    assert message in result.stderr and ("1024 + 1024 tokens" in result.stdout) == (not message)
