"""How our outputs are stored: tensors, the manifest, checksums, saved results, staging and pushing."""
