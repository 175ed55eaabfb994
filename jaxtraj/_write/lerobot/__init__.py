"""Writing LeRobot v3.0."""
