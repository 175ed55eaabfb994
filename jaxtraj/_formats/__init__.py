"""One module for each format. A new one is added to `READERS` and to `LoadFormat`."""

from jaxtraj._formats.aloha import AlohaReader
from jaxtraj._formats.arrays.reader import ArraysReader
from jaxtraj._formats.lerobot.reader import LeRobotReader
from jaxtraj._formats.maniskill import ManiSkillReader
from jaxtraj._formats.minari import MinariReader
from jaxtraj._formats.reader import Reader, StreamingReader
from jaxtraj._formats.replay_buffer import ReplayBufferReader
from jaxtraj._formats.rlds.reader import RLDSReader
from jaxtraj._formats.robomimic import RobomimicReader
from jaxtraj._formats.rosbag.reader import RosbagReader
from jaxtraj._formats.saved.reader import SavedReader

# The first that recognises a path reads it.
READERS: tuple[type[Reader], ...] = (
    SavedReader,
    ManiSkillReader,
    RobomimicReader,
    LeRobotReader,
    RLDSReader,
    AlohaReader,
    MinariReader,
    ReplayBufferReader,
    RosbagReader,
    ArraysReader,  # It takes any file, so it counts only where no other finds a dataset.
)
FORMATS = tuple(dict.fromkeys(reader.format for reader in READERS))
STREAMING_READERS = tuple(reader for reader in READERS if issubclass(reader, StreamingReader))
