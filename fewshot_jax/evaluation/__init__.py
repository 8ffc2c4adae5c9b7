"""Trials, baselines, calibration and metrics."""
