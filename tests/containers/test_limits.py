"""Files that claim more than they hold, and files with bytes cut or altered."""

import sys

import h5py
import numpy as np
import pytest
from helpers import run_script

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform != "linux", reason="caps memory with RLIMIT_AS"),
]

CAPPED = """
    import resource, sys, warnings, psutil, jaxtraj
    from pathlib import Path
    warnings.simplefilter("ignore")
    cap = psutil.Process().memory_info().vms + (2 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
"""


def cycle(file):
    file["traj_0/obs/a/again"] = file.create_group("traj_0/obs")


def fan_out(file):
    group = file.create_group("traj_0/obs")
    for level in range(25):
        group["a"] = group["b"] = below = file.create_group(f"levels/{level}")
        group = below


def virtual(file, rows, source):
    layout = h5py.VirtualLayout((rows, 10**6), "f4")
    layout[:2] = h5py.VirtualSource(".", source, (2, 10**6))
    file.create_virtual_dataset("traj_0/obs", layout)


def short_chunk(file):
    data = file.create_dataset(
        "traj_0/obs", (2, 10**9), "u1", chunks=(2, 10**9), compression="gzip"
    )
    data.id.write_direct_chunk((0, 0), b"x\x9c\x03\x00\x00\x00\x00\x01")


CLAIMS = {
    "cycle": (cycle, "cycle"),
    "soft": (lambda file: file.__setitem__("traj_0/obs", h5py.SoftLink("/traj_0/obs")), "link"),
    "fan": (fan_out, "cycle"),
    "deep": (lambda file: file.create_group("traj_0/obs" + "/x" * 2000), "32 levels"),
    "unwritten": (lambda file: file.create_dataset("traj_0/obs", (2, 10**12), "f4"), "holds only"),
    "sparse": (
        lambda file: file.create_dataset("traj_0/obs", (2, 10**12), "f4", chunks=(1, 8)),
        "holds only",
    ),
    "endless": (
        lambda file: file.create_dataset("traj_1/actions", (10**15, 0), "f4"),
        "holds only",
    ),
    "bomb": (short_chunk, "holds only"),
    "virtual": (lambda file: virtual(file, 2, "traj_0/obs"), "cycle"),
}


def test_claims_past_the_limits_get_a_quick_refusal(tmp_path):
    for name, (add, _) in CLAIMS.items():
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            file["traj_0/actions"] = np.ones((2, 1))
            add(file)
    script = """
    for name in sys.argv[1:]:
        try:
            jaxtraj.load(f"{name}.h5", cache="low_dim")
        except jaxtraj.FormatError as error:
            print(repr(str(error)))
        if name != "endless":
            assert jaxtraj.load(f"{name}.h5", keys="action").num_steps == 2
    """
    messages = run_script(tmp_path, CAPPED + script, *CLAIMS, cwd=tmp_path, timeout=60).splitlines()
    for message, (name, (_, cause)) in zip(messages, CLAIMS.items(), strict=True):
        assert f"{name}.h5" in message and cause in message


def test_zeros_in_a_heap_of_text_are_an_error_and_not_an_endless_loop(tmp_path):
    with h5py.File(tmp_path / "attribute.h5", "w") as file:
        file["data/demo_0/actions"] = np.ones(2)
        file["data"].attrs["env_args"] = "{}"
    with h5py.File(tmp_path / "leaf.h5", "w") as file:
        file["traj_0/actions"] = np.array(["a", "b"], h5py.string_dtype())
    for path in tmp_path.iterdir():
        data = path.read_bytes()
        first_entry = data.index(b"GCOL") + 16
        path.write_bytes(data[:first_entry] + bytes(16) + data[first_entry + 16 :])
    script = """
    for name in ("attribute.h5", "leaf.h5"):
        try:
            jaxtraj.load(name, keys="action")
        except jaxtraj.FormatError as error:
            print(error)
    """
    assert run_script(tmp_path, CAPPED + script, cwd=tmp_path, timeout=60).count("is corrupt") == 2


FUZZ = """
    import numpy as np
    from samples import maniskill, robomimic

    rng = np.random.default_rng(int(sys.argv[2]))
    path = Path("a.h5")
    if sys.argv[1] == "maniskill":
        episodes = [maniskill.stored_episode(rng, 2, images=False) for _ in range(2)]
        episodes = [e | {"obs/rgb": np.ones((3, 16, 16, 2), "u1")} for e in episodes]
        maniskill.write_file(path, episodes, [{"episode_id": 0}, {"episode_id": 1, "success": 1}])
    else:
        demos = {n: robomimic.stored_demo(rng, 2, images=False, next_obs=False) for n in range(2)}
        robomimic.write_file(path, demos, {"train": [0]})
    files = {file: file.read_bytes() for file in Path().glob("a.*")}
    outcomes = []
    for trial in range(int(sys.argv[3])):
        for file, data in files.items():
            file.unlink()
            file.write_bytes(data)
        file = path if trial % 5 else max(files)
        data = np.frombuffer(files[file], np.uint8).copy()
        if trial % 7:
            places = rng.choice(np.flatnonzero(data), rng.integers(1, 6))
            data[places] = rng.integers(0, 256, len(places))
        file.write_bytes(data[: None if trial % 7 else rng.integers(len(data))].tobytes())
        try:
            cache, on_error = ["all", "none"][trial % 2], ["raise", "skip"][trial // 2 % 2]
            jaxtraj.load(path, cache=cache, on_error=on_error).steps()
            outcomes.append("data")
        except jaxtraj.JaxtrajError:
            outcomes.append("error")
    print(*sorted(set(outcomes)))
"""


@pytest.mark.parametrize("name", ["maniskill", "robomimic"])
def test_cut_and_altered_files_give_data_or_our_error(tmp_path, name):
    assert run_script(tmp_path, CAPPED + FUZZ, name, 0, 300, cwd=tmp_path) == "data error\n"
