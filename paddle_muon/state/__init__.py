"""Where state lives, and how it is saved."""
