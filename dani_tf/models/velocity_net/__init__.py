"""The ageing model of the `fast` preset, which predicts stationary velocity fields."""
