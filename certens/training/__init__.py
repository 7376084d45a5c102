"""Training ResNets with Gaussian noise, and the demo's images."""
