"""Words and pages made from manifests and results: summaries, the model card and the report."""
