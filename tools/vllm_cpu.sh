#!/usr/bin/env bash
# vllm_cpu.sh DIR: make a virtual environment in which a real vLLM 0.27.1 generates on an AVX2 CPU.
#
# For tests only. vLLM publishes no CPU wheel to the package index, and its own CPU build downloads
# oneDNN. This compiles just the kernels that a dense decoder needs, from vLLM's source distribution.
# Needs uv and g++; takes about 5 minutes and 3.5 GB. Afterwards: . DIR/bin/activate; . DIR/vllm.env
set -euo pipefail
version=0.27.1
venv=$(realpath -m "${1:?usage: vllm_cpu.sh DIR}")
python=$venv/bin/python
build=$venv/build
newest=$(grep -h '^trl==' "$(dirname "$0")"/../matrix/locks/trl-*.txt | sort -V | tail -1)
install() { uv pip install -q -p "$python" ${PIP_FIND_LINKS:+--find-links "$PIP_FIND_LINKS"} "$@"; }
# One release for each older way in which TRL syncs weights.
install_older() {
  for release in 0.27.1 1.0.0 1.20.0; do install --no-deps --target "$venv/trl-$release" "trl==$release"; done
}

# vllm.env is written last, so it marks a finished build.
if [[ -f $venv/vllm.env && -x $python ]]; then
  install "$newest"
  install_older
  echo "vLLM $version for CPU is already in $venv"
  exit
fi

uv venv -q --allow-existing -p python3 "$venv"
mkdir -p "$build"
install pypi-simple
"$python" - "$version" "$build/vllm.tar.gz" <<'PY'
import sys
from pypi_simple import PyPISimple

with PyPISimple() as index:
    files = index.get_project_page("vllm").packages
    sdist = next(f for f in files if f.version == sys.argv[1] and f.package_type == "sdist")
    index.download_package(sdist, sys.argv[2])
PY
tar -xzf "$build/vllm.tar.gz" -C "$build"
source=$build/vllm-$version
install torch==2.13.0 -r "$source/requirements/common.txt" numba==0.65.0 "$newest" peft pip pytest
install --no-deps "vllm==$version"
install_older
site=$("$python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))')
headers=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')

cd "$source/csrc/cpu"
"$python" generate_cpu_attn_dispatch.py >/dev/null
"$python" - >"$build/bindings.cpp" <<'PY'
import re

# Register only the kernels that are compiled below.
head, mark, body = open("torch_bindings.cpp").read().partition("TORCH_LIBRARY")
body = body.replace("#if defined(__AVX512F__) || defined(__AVX2__) ||", "#if defined(__AVX512F__) ||")
left_out = "dynamic_4bit|chunk_gated|fused_sigmoid|fused_gdn|mla_decode|causal_conv|selective_|mamba"
print(head + mark + re.sub(rf"  ops\.(?:impl|def)\((?:(?!\);).)*?&(?:{left_out})\w*\);\n", "", body, flags=re.S))
PY
flags=(-std=c++20 -O1 -fPIC -w -fopenmp -mavx2 -mf16c -DVLLM_CPU_EXTENSION -DVLLM_NUMA_DISABLED
  -DTORCH_EXTENSION_NAME=_C -I. -I.. -I"$headers" -I"$site/torch/include"
  -I"$site/torch/include/torch/csrc/api/include")
echo '#include <torch/all.h>' >"$build/torch.h"
g++ "${flags[@]}" -x c++-header "$build/torch.h" -o "$build/torch.h.gch"
printf '%s\n' cpu_attn.cpp "$build/bindings.cpp" utils.cpp spec_decode_utils.cpp activation.cpp \
  layernorm.cpp pos_encoding.cpp | xargs -P2 -n1 g++ "${flags[@]}" -include "$build/torch.h" -c
g++ -shared -fopenmp ./*.o -L"$site/torch/lib" -ltorch -ltorch_cpu -lc10 \
  -Wl,-rpath,'$ORIGIN/../torch/lib' -o "$site/vllm/_C_AVX2.abi3.so"
# On a CPU with AVX-512 vLLM looks for the kernels under these names.
for name in _C _C_AVX512; do ln -sf _C_AVX2.abi3.so "$site/vllm/$name.abi3.so"; done
# vLLM picks its CPU platform by this suffix.
sed -i "s/^Version: $version\$/&+cpu/" "$site/vllm-$version.dist-info/METADATA"
rm -rf "$build"

cat >"$venv/vllm.env" <<'ENV'
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 HF_HUB_DISABLE_TELEMETRY=1
export VLLM_HOST_IP=127.0.0.1 MASTER_ADDR=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export VLLM_CPU_KVCACHE_SPACE=1 VLLM_CPU_OMP_THREADS_BIND=nobind TORCH_COMPILE_DISABLE=1
ENV
echo "vLLM $version for CPU is in $venv"
