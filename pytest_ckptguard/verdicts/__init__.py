"""Judge loads, compare their results, group them by cause, and keep the baseline."""
