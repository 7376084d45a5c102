"""Training ResNets under noise, and the demo's images."""
