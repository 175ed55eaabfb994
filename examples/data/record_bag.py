"""Writes `demo_bag`, a ROS 2 bag of four seconds: two joints, their commands, and a camera."""

import shutil

import numpy as np
import simplejpeg
from rosbags.rosbag2 import StoragePlugin, Writer
from rosbags.typesys import Stores, get_typestore

store, none = get_typestore(Stores.ROS2_HUMBLE), np.empty(0)
State, Image = (store.types[f"sensor_msgs/msg/{n}"] for n in ("JointState", "CompressedImage"))
Header, Time = store.types["std_msgs/msg/Header"], store.types["builtin_interfaces/msg/Time"]

shutil.rmtree("demo_bag", ignore_errors=True)
with Writer("demo_bag", version=9, storage_plugin=StoragePlugin.MCAP) as bag:
    types = {"/joint_states": State, "/arm/commands": State, "/front/compressed": Image}
    topics = {t: bag.add_connection(t, types[t].__msgtype__, typestore=store) for t in types}
    for tick in range(400):
        time = tick * 10**7
        header, angles = Header(Time(*divmod(time, 10**9)), ""), np.sin([tick / 50, tick / 90])
        messages = {"/joint_states": State(header, ["shoulder", "elbow"], angles, none, none)}
        if tick % 2 == 0:
            goal = angles[::-1] + 0.02
            messages["/arm/commands"] = State(header, ["elbow", "shoulder"], goal, none, none)
        if tick % 4 == 0 and not 200 < tick < 240:  # The camera drops out once.
            frame = np.zeros((48, 64, 3), np.uint8)
            frame[:, : tick // 8 + 4, 0] = 255
            file = np.frombuffer(simplejpeg.encode_jpeg(frame), np.uint8)
            messages["/front/compressed"] = Image(header, "jpeg", file)
        for topic, message in messages.items():
            bag.write(topics[topic], time, store.serialize_cdr(message, message.__msgtype__))
