"""Recordings with timestamps: MCAP files, and ROS 1 and ROS 2 bags."""
