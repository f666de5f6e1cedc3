"""The entry point of python -m paddle_muon."""

from .commands import main

if __name__ == "__main__":
    main()
