"""The network that predicts template coordinates, from which registration to the template starts."""
