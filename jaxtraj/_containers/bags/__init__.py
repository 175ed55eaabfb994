"""MCAP files and ROS bags: where their messages lie, and how they decode."""
