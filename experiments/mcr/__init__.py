"""Maximal correlation regression."""
