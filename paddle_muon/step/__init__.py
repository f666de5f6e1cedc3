"""The parts of a step: its cached plan, the finite check and clip, its metrics, and what is refused beforehand."""
