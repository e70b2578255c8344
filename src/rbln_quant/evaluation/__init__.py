"""How close a checkpoint is to its reference under the NPU's rounding, computed one block at a time."""
