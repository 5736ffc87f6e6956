"""DANI-Net and 3D.S-DANI-Net (Ravi et al.): a conditional adversarial autoencoder for each slice."""
