"""The SDK's side of the hand-off. It runs in the SDK's interpreter, so it imports nothing else of rbln-quant."""
