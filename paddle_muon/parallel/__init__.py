"""Communication between ranks: the transport, tensor parallelism, and the one hook into fleet."""
