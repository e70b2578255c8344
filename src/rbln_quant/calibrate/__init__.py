"""The steps of the pipeline that need data: observing scales, transforming weights and fitting codes."""
