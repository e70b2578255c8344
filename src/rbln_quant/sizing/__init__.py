"""How much of a device a model takes, on how many it is served, and by which command."""
