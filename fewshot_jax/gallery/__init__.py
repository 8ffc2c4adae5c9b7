"""Galleries: enrolled examples, their file, and their audit."""
