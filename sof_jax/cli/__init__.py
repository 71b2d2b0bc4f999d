"""The `sof` command."""
