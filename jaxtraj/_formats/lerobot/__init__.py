"""LeRobot v2.0, v2.1 and v3.0: a folder of Parquet tables and MP4 files, with `meta/info.json`."""
