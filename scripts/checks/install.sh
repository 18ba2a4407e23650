#!/bin/sh
# Installs the committed tree as a wheel and from a git URL, each outside the checkout and with no
# compiler on the PATH, and runs the three main commands. Usage: check_install.sh MODEL TEXT
set -eu
checkout=$(cd "$(dirname "$0")/../.." && pwd)
model=$1 text=$(realpath "$2") scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

mkdir tools
for tool in git uname; do ln -s "$(command -v $tool)" tools/; done
python3 -m venv env
env/bin/pip wheel --quiet --no-deps "git+file://$checkout"

for package in "$(ls ./*.whl)" "git+file://$checkout"; do
  (
    export PATH="$scratch/env/bin:$scratch/tools" XDG_CACHE_HOME="$scratch/cache"
    export HF_HOME="${HF_HOME:-$HOME/.cache/huggingface}"
    pip uninstall --quiet --yes mlx-hadamard
    pip install --quiet "$package"
    mlx-hadamard doctor
    mlx-hadamard convert "$model" -o out --overwrite --effort fast --calibration-tokens 256
    mlx-hadamard generate out --prompt "What is the capital of France?" --max-tokens 16
    mlx-hadamard perplexity out --text "$text" --context 256 --windows 1
  )
done
