import numpy as np

from samples import Sample

WRITERS = {}


def write(path, rng):
    from builders import bags

    path.mkdir()
    episodes = []
    for number, kind in enumerate(["mcap", "mcap-zstd", "ros2-sqlite3", "ros1-lz4"]):
        messages = bags.recording(rng, seconds=np.linspace(1, 2, 4)[number], drops=0)
        bags.write_bag(path / f"run_{number}", messages, kind)
        episodes.append(bags.naive_episode(messages))
        assert episodes[-1].pop("step_valid").all()
    return Sample(path, "rosbag", episodes, atol=2, options=bags.OPTIONS)


NEEDING_OPTIONS = {"bags": write}
