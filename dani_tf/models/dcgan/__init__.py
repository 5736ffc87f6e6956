"""The DCGAN of Bermudez et al., which generates synthetic slices."""
