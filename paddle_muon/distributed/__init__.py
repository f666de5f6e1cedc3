"""All that knows about ranks: who owns what, how it travels, tensor parallelism, and the hooks into fleet."""
