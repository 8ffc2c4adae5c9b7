"""Checked files, the terminal, settings, and which backend this is."""
