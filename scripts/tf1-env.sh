#!/bin/sh
# Build .envs/tf1.15 or .envs/tf1.12: an old interpreter that holds only TensorFlow and what it needs.
# Usage: scripts/tf1-env.sh 1.15|1.12
set -eu

case "${1:-}" in
1.15) python=3.7 pip=24.0 pins="tensorflow==1.15.5 protobuf<3.21 h5py<3 pillow<10" ;;
1.12) python=3.6 pip=21.3.1 pins="tensorflow==1.12.3 numpy<1.17 termcolor==1.1.0 protobuf<3.20 h5py<3" ;;
*) echo "usage: $0 1.15|1.12" >&2 && exit 2 ;;
esac
env="$(cd "$(dirname "$0")/.." && pwd)/.envs/tf$1"

has() { command -v "$1" >/dev/null 2>&1; }
works() { "$env/bin/python" -W ignore -c 'import tensorflow' >/dev/null 2>&1; }
from_pyenv() { has pyenv && ls -d "$(pyenv root)/versions/$python".*/bin/python 2>/dev/null | tail -n 1 | grep .; }

if [ -e "$env/ready" ] && "$env/bin/python" -c '' 2>/dev/null || works; then
    touch "$env/ready"
    exit 0
fi

echo "Building TensorFlow $1 on Python $python in $env"
rm -rf "$env"
if base=$(from_pyenv); then
    "$base" -m venv "$env"
elif "python$python" -c 'import ensurepip' 2>/dev/null; then
    "python$python" -m venv "$env"
elif conda=$(command -v micromamba || command -v mamba || command -v conda); then
    "$conda" create -y -q -p "$env" --override-channels -c conda-forge "python=$python" pip
elif has pyenv; then
    pyenv install "$python"
    "$(from_pyenv)" -m venv "$env"
else
    echo "TensorFlow $1 needs Python $python. Install micromamba, conda or pyenv, and run this again." >&2
    exit 1
fi

"$env/bin/python" -m pip install -q "pip==$pip"
# shellcheck disable=SC2086  # one word a pin
"$env/bin/python" -m pip install -q --prefer-binary $pins
"$env/bin/python" -W ignore -c 'import tensorflow'
touch "$env/ready"
