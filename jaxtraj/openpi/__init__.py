"""A data loader and statistics for openpi, which is imported only when they are called."""

from jaxtraj.openpi._loader import DataLoader, create_data_loader
from jaxtraj.openpi._ranges import with_ranges

__all__ = ["DataLoader", "create_data_loader", "with_ranges"]
