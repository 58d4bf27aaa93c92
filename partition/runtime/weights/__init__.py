"""How weights are stored on the devices, and how they are first drawn."""
