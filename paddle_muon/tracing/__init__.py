"""What each weight is, from how a forward pass uses it."""
