"""Blocks in memory: read as a plan says, rescaled without changing their function, and run by transformers."""
