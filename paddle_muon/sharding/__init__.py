"""Sharding: a pure plan, flat buffers, their exchange, and the optimizer that fleet wraps."""
