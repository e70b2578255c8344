"""The hand-off to the SDK, its dry run, and `selftest`."""
