"""One step and one loop, with the devices, checkpoints and run folder around them."""
