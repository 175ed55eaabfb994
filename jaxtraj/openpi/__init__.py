"""A data loader and statistics for openpi, which is imported only when they are called."""

from jaxtraj.openpi._loader import DataLoader, create_data_loader

__all__ = ["DataLoader", "create_data_loader"]
