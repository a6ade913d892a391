"""Which program a command launches, and with what."""

import re
from dataclasses import dataclass, replace
from itertools import pairwise, takewhile

from regraft_compat.scanning.recipes.shell import UNKNOWN, Command, Flag, as_flag, unmarked

# A script that follows one of these is run; one that follows `cp` or `ruff` is not.
_LAUNCHER = re.compile(rf"(.*/)?(i?python[\d.]*|accelerate|torchrun|deepspeed|srun)|{UNKNOWN}")
_RUNS_NEXT_WORD = ("run", "srun", "nohup", "exec", "time", "env", "-m")
_TRL_COMMANDS = ("sft", "dpo", "grpo", "kto", "reward", "rloo", "distillation", "vllm-serve")
_LAUNCHER_MODULES = (
    "torch.distributed.",
    "accelerate.",
    "deepspeed",
    "regraft",
    "pdb",
    "debugpy",
    "cProfile",
)
_ONLY_TEXT = ("echo", "printf", "grep", "pkill", "pgrep", "install", "add", "show", "uninstall")
_NEXT_COMMAND = ("&&", "||", "|", ";", "&")
_TRL_SCRIPT = re.compile(r"(?:.*/)?trl/scripts/(\w+)\.py")
VLLM_SERVER = "vllm/entrypoints/openai/api_server.py"  # it takes the flags of `vllm serve`
_RECIPE_SUFFIXES = (".yaml", ".yml", ".json")


@dataclass(frozen=True)
class Launch:
    script: str  # its path, which may hold UNKNOWN
    line: int
    flags: list[Flag]
    recipe: str | None
    is_open: bool  # where a flag could stand, there is text that is known only when it runs

    @property
    def trl_module(self) -> str | None:
        """The `trl` command runs these."""
        match = _TRL_SCRIPT.fullmatch(self.script)
        return f"trl.scripts.{match[1]}" if match else None


def launch_in(command: Command) -> Launch | None:
    words, launching = command.words, False
    for place, word in enumerate(words):
        before, after = words[place - 1] if place else "run", "".join(words[place + 1 : place + 2])
        if word in _ONLY_TEXT and not launching:
            return None
        is_command = before in _RUNS_NEXT_WORD and re.fullmatch(rf"[a-z{UNKNOWN}][\w-]*", after)
        if re.fullmatch(r"(.*/)?trl(\.cli)?", word) and (is_command or after in _TRL_COMMANDS):
            return _launch(f"trl/scripts/{after.replace('-', '_')}.py", command, place + 2)
        if re.fullmatch(r"(.*/)?vllm", word) and after == "serve":
            return _launch(VLLM_SERVER, command, place + 2)
        if launching and unmarked(before) in ("-m", "--module") and not word.startswith(_LAUNCHER_MODULES):
            return _launch(word.replace(".", "/") + ".py", command, place + 1)
        if word.endswith(".py") and "=" not in word and (launching or before in _RUNS_NEXT_WORD):
            return _launch(word, command, place + 1)
        launching |= bool(_LAUNCHER.fullmatch(word)) and (word != UNKNOWN or before in _RUNS_NEXT_WORD)
    return _launch_of_unknown(command) if launching else None


def _launch_of_unknown(command: Command) -> Launch | None:
    words = command.words
    launchers = [
        n for n, word in enumerate(words) if word not in (UNKNOWN, "srun") and _LAUNCHER.fullmatch(word)
    ]
    unknown = [n for n, word in enumerate(words) if launchers and n > launchers[0] and word.endswith(UNKNOWN)]
    scripts = [n for n in unknown if not words[n - 1].startswith("-")] or unknown  # else an option's value
    return _launch(UNKNOWN, command, scripts[0] + 1) if scripts else None


def _launch(script: str, command: Command, first: int) -> Launch:
    arguments = list(takewhile(lambda word: word not in _NEXT_COMMAND, command.words[first:]))
    flags, named = [], arguments[:1]
    for place, word in enumerate(arguments):
        if flag := as_flag(word):
            value = flag.value or "".join(arguments[place + 1 : place + 2])
            if flag.name == "config":
                named = [value]
            elif flag.name != "help":
                flags.append(replace(flag, value=value))
    recipe = next((word for word in named if word.endswith(_RECIPE_SUFFIXES) and not as_flag(word)), None)
    is_open = any(word == UNKNOWN and not as_flag(before) for before, word in pairwise(["", *arguments]))
    return Launch(script, command.line, flags, recipe, is_open)
