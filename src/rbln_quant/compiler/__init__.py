"""The compile stage: option checks, the simulator, and the hand-off to the SDK."""
