"""Takes a strategy through the epochs of a run, and shows its progress."""
