"""Maximal correlation without class labels."""
