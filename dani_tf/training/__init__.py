"""Training, checkpointing, logging and export, shared by every network."""
