"""Which rule and which layout each parameter gets."""
