"""Picking the largest scores of each row."""
