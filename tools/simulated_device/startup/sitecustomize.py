"""Python runs this as it starts, in every process under the simulated device. It waits for paddle_muon's import."""

import sys
from pathlib import Path


class _PoseFirst:
    """Finds no module. By the time that the package's device module is wanted, Paddle can be imported whole."""

    def find_spec(self, name, path, target=None):
        if name == "paddle_muon.core.device":
            sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
            sys.path.append(str(Path(__file__).parents[2]))
            from simulated_device import poses

            poses.install()


sys.meta_path.insert(0, _PoseFirst())
