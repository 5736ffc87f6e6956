"""Networks, each with its losses, its training step and its inference."""
