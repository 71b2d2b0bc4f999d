"""The two papers' experiments, each an absl binary: `python -m experiments.<name>`."""
