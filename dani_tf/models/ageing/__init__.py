"""The interface, metadata and trainer that both ageing models use."""
