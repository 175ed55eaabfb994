import collections
import enum

DroidActionSpace = enum.Enum("DroidActionSpace", ["JOINT_POSITION", "JOINT_VELOCITY"])
RLDSDataset = collections.namedtuple(
    "RLDSDataset", ["name", "version", "weight", "filter_dict_path"], defaults=[None]
)
