"""A step: the engine that runs it, its cached plan, the finite check and clip, and its metrics."""
