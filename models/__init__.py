"""The zoo. Each file has a `model`, and the settings for `training` it from the command line."""
