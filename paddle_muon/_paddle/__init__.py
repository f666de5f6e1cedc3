"""All use of Paddle's private API, by subject."""
