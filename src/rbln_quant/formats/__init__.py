"""Checkpoints on disk and on the Hub. Only `reader`, `decode` and `writer` import torch."""
