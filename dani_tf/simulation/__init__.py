"""The in-memory results of `simulate` and `atrophy`, and the functions that compute them."""
