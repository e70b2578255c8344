"""read -> plan -> [transform] -> [observe] -> round -> [propagate] -> write, one decoder layer at a time."""
