"""How a source is stored, on disk or on the Hub. Only `reader`, `decode` and `plausibility` import torch."""
