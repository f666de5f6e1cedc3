"""Host memory that poses as four accelerator cards, for tests. docs/simulated-device.md describes it."""
