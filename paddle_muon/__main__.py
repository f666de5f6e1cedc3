"""python -m paddle_muon: checks the install, and exits non-zero on a mismatch."""

import argparse
import sys

from .selftest import run_check

if __name__ == "__main__":
    argparse.ArgumentParser(
        prog="python -m paddle_muon", description=(run_check.__doc__ or "").split("\n\n")[0]
    ).parse_args()
    try:
        run_check()
    except RuntimeError as error:
        sys.exit(str(error))
