#!/usr/bin/env bash
# Unpacks the engines' published Python source in FOLDER. Their dependencies are not needed.
#
#     tests/integrations/fetch_sources.sh build/engines
#     export SLOTMAP_VLLM_SOURCE=build/engines/vllm-0.36.0
#     export SLOTMAP_SGLANG_SOURCE=build/engines/sglang-1.0.1
set -euo pipefail
folder=${1:?usage: fetch_sources.sh FOLDER}
wheels=$(mktemp -d)
trap 'rm -r "$wheels"' EXIT

# vLLM 0.34 is there to be refused.
for release in vllm-0.34.0 vllm-0.35.0 vllm-0.36.0 sglang-1.0.1; do
  # Nothing compiled is taken from the wheels, so the same ones serve every host.
  python3 -m pip download --quiet --no-deps --only-binary=:all: --dest "$wheels" \
    --python-version 3.11 --platform manylinux_2_28_x86_64 --platform manylinux_2_34_x86_64 \
    "${release/-/==}"
  python3 - "$folder/$release" "$wheels/$release"-*.whl <<'PYTHON'
import sys, zipfile
wheel = zipfile.ZipFile(sys.argv[2])
wheel.extractall(sys.argv[1], [name for name in wheel.namelist() if name.endswith(".py")])
PYTHON
done
