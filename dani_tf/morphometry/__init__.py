"""Tensor-based morphometry: registration of two visits, regional change and sample sizes."""
