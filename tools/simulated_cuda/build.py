"""Compile the native library, once for each build of torch."""

import ctypes
import fcntl
import hashlib
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

_SOURCES = Path(__file__).with_name("native")
_FLAGS = ["-std=c++20", "-O1", "-w", "-shared", "-fPIC"]


def library_for(torch: Path, cache: str) -> Path:
    """`torch` is the folder of the package, which has not been imported yet."""
    version = runpy.run_path(str(torch / "version.py"))
    if version.get("cuda") or version.get("hip"):
        raise RuntimeError(
            f"The simulated CUDA device needs a CPU build of torch, but {sys.executable} has "
            f"{version['__version__']}. Install a CPU build in that environment."
        )
    contents = [path.read_bytes() for path in (torch / "version.py", *sorted(_SOURCES.iterdir()))]
    digest = hashlib.sha256(repr([contents, _FLAGS]).encode()).hexdigest()[:16]
    library = Path(cache, f"torch-{version['__version__']}-{digest}.so")
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with library.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():  # another process may have compiled it meanwhile
                _compile(torch, library)
    # The library names no folder, so that environments can share it. It finds these once they are loaded.
    for name in ("libtorch_global_deps.so", "libtorch_cpu.so"):
        ctypes.CDLL(str(torch / "lib" / name), ctypes.RTLD_GLOBAL if "global" in name else ctypes.RTLD_LOCAL)
    return library


def _compile(torch: Path, library: Path) -> None:
    if not (compiler := shutil.which("g++")):
        raise RuntimeError(
            "The simulated CUDA device is compiled with g++, which is not on PATH. Install it."
        )
    print("Compiling the simulated CUDA device, once for this build of torch.", file=sys.stderr)
    c10 = (torch / "lib" / "libc10.so").resolve()  # conda keeps libraries and headers outside the package
    has_new_abi = b"__cxx11" in c10.read_bytes()
    partial = library.with_suffix(".partial")
    command = [compiler, *_FLAGS, f"-D_GLIBCXX_USE_CXX11_ABI={has_new_abi:d}", str(_SOURCES / "library.cpp")]
    command += [f"-I{torch / 'include'}", f"-I{c10.parents[1] / 'include'}", "-o", str(partial)]
    command += [f"-L{torch / 'lib'}", "-lc10", "-ltorch_cpu"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"g++ could not compile the simulated CUDA device:\n{done.stderr}")
    partial.replace(library)
