"""The `jaxtraj` command."""
