"""Data sets, images, splits, samplers and augmentation."""
