"""Text and other records as windows of tokens, for calibration and evaluation alike."""
