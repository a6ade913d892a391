"""Run a command, and every Python that it starts, on a simulated CUDA device."""

import argparse
import os
import re
import signal
from pathlib import Path

from .children import with_startup
from .settings import MOST_GPUS, VARIABLE, Settings

_UNITS = {"": 1, "B": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("KMGT", 1)
    for suffix, base in (("", 1024), ("IB", 1024), ("B", 1000))
}


def _gpus(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= MOST_GPUS:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number from 1 to {MOST_GPUS}")
    return int(text)


def _capability(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,2})\.(\d)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability, such as 7.5 or 9.0")
    return int(match[1]), int(match[2])


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([A-Z]*)", text.upper())
    if not match or match[2] not in _UNITS or not 1 <= float(match[1]) * _UNITS[match[2]] < 2**62:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size, such as 16GiB or 500MB")
    return int(float(match[1]) * _UNITS[match[2]])


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m tools.simulated_cuda", description=__doc__)
    parser.add_argument("--gpus", type=_gpus, default=1, metavar="N", help="how many GPUs (default: 1)")
    parser.add_argument(
        "--capability",
        type=_capability,
        default="9.0",
        metavar="X.Y",
        help="7.5 is a T4, 8.0 an A100 and 9.0 an H100 (default: 9.0)",
    )
    parser.add_argument(
        "--memory", type=_size, default="80GiB", metavar="SIZE", help="of each GPU (default: 80GiB)"
    )
    parser.add_argument(
        "--kernels",
        choices=["interpreter", "reference"],
        default="interpreter",
        help="run Triton kernels under Triton's interpreter (default), or their quicker torch references",
    )
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="COMMAND...")
    return parser


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        parser.error("give a command to run, such as: python train.py")
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "simulated-cuda").absolute()
    major, minor = options.capability
    settings = Settings(options.gpus, major, minor, options.memory, options.kernels, str(cache))
    environment = {**os.environ, VARIABLE: settings.as_text(), "TRITON_INTERPRET": "1"}
    environment.pop("CUDA_VISIBLE_DEVICES", None)  # it names the host's real GPUs
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would pass that on
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(command[0], command, with_startup(environment))
    except OSError as error:
        parser.error(f"{command[0]!r} cannot be started: {error.strerror}")


if __name__ == "__main__":
    main()
