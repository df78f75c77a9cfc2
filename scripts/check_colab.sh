#!/usr/bin/env bash
# Runs the notebooks as a new user would, in the environment that Colab published in August 2026: with an old JAX and
# Flax installed, NumPy imported, no clone beside them, and FILE as the answer when one asks for an upload.
#
# usage: scripts/check_colab.sh FILE [NOTEBOOK ...]      FILE is a wheel or an sdist. It needs python3.13.
set -euo pipefail
notebooks=$(realpath "$(dirname "$0")/../notebooks")
upload=$(realpath "$1")
shift
# The second needs a newer Flax than the first leaves behind.
[ $# -gt 0 ] || set -- quick_start train_language_model benchmark pretrained_model
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

python3.13 -m venv "$work/venv"
source "$work/venv/bin/activate"
unset PYTHONPATH
pip install --quiet --no-compile jax==0.7.2 numpy==2.1.3 flax==0.11.2 optax matplotlib tqdm ipykernel nbclient

colab=$(python -c "import sysconfig; print(sysconfig.get_path('purelib'))")/google/colab
mkdir -p "$colab" "$work/content" "$work/ipython/profile_default/startup"
printf 'import shutil\n\ndef upload():\n    shutil.copy("%s", ".")\n' "$upload" >"$colab/files.py"
touch "$colab/output.py" # which JAX imports there
echo "import numpy, google.colab" >"$work/ipython/profile_default/startup/colab.py"

cd "$work/content"
for name in "$@"; do
  echo "-- $name (at $SECONDS s)"
  cp "$notebooks/$name.ipynb" .
  # A notebook that asks for a restart fails here: from this environment, none needs one.
  IPYTHONDIR=$work/ipython JAXGEMM_NOTEBOOK_SMALL=1 PIP_QUIET=0 jupyter execute --timeout=900 "$name.ipynb"
done
python -m jaxgemm | tee report
grep -q "moe_mlp  *ok  *cpu" report
