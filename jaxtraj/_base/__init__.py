"""What every layer may use: errors, tree paths, the machine and progress bars."""
