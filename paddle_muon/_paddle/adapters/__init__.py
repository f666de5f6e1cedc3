"""Where Paddle's wrappers meet our optimizers: the private methods that they call, and the patches that they need."""
