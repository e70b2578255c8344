"""The `plan` command: from configs alone, which schemes an NPU takes and on how many devices."""
