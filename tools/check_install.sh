#!/usr/bin/env bash
# Installs the committed package as a wheel and from a git URL, and trains with each from outside the checkout.
# Usage: tools/check_install.sh PYTHON, where PYTHON has Paddle and the package's dependencies.
set -euo pipefail
python=$(cd "$(dirname "$1")" && pwd)/$(basename "$1")
repository=$(git rev-parse --show-toplevel)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

git clone --quiet "$repository" clone
"$python" -m pip wheel --quiet --no-deps --wheel-dir wheels ./clone
"$python" -m pip install --quiet --no-deps --target from-wheel wheels/*.whl
"$python" -m pip install --quiet --no-deps --target from-git "git+file://$repository"
rm -rf clone

for site in from-wheel from-git; do
  test -f "$site/paddle_muon/py.typed"
  PYTHONPATH=$site "$python" - "$site" <<'PYTHON'
import sys

import paddle
import paddle_muon

assert sys.argv[1] in paddle_muon.__file__, paddle_muon.__file__
paddle.seed(0)
model = paddle.nn.Sequential(paddle.nn.Linear(8, 32), paddle.nn.Tanh(), paddle.nn.Linear(32, 8))
optimizer = paddle_muon.Muon(0.02, model=model)
x, losses = paddle.randn([64, 8]), []
for _ in range(100):
    loss = ((model(x) - x) ** 2).mean()
    loss.backward()
    optimizer.step()
    optimizer.clear_grad()
    losses.append(loss.item())
assert losses[-1] < losses[0] / 10, losses
print(f"{sys.argv[1]}: the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
PYTHON
  PYTHONPATH=$site "$python" -m paddle_muon run "$python" -c "import paddle; print(paddle.optimizer.Muon)"
done
