"""Photographs, on the pretrained backbone."""
