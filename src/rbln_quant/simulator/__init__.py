"""The NPU's operators over a whole model, and generation."""
