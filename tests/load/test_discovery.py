"""Finding the dataset among what else lies in a folder or a zip."""

import zipfile

import h5py
import numpy as np
import pytest

import jaxtraj


def arrays(seed, steps=6):
    rng = np.random.default_rng(seed)
    return {"obs": rng.random((steps, 3)), "action": rng.random((steps, 2))}


@pytest.mark.parametrize("method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_zip_of_npz_files_loads_as_their_folder(tmp_path, method, save):
    with zipfile.ZipFile(tmp_path / "all.zip", "w", method) as archive:
        for number in range(3):
            save(tmp_path / "one.npz", **arrays(number, 400))
            archive.write(tmp_path / "one.npz", f"{number}.npz")
    episodes = jaxtraj.load(tmp_path / "all.zip")
    assert [e["action"].tolist() for e in episodes] == [
        arrays(number, 400)["action"].tolist() for number in range(3)
    ]


def test_an_npz_whose_first_array_has_a_long_name_is_recognised(tmp_path):
    np.savez(tmp_path / "a.npz", **{"x" * 400: np.zeros(6)}, **arrays(0))
    assert jaxtraj.load(tmp_path / "a.npz").num_steps == 6


def test_hdf5_files_that_are_named_npz_keep_their_format(tmp_path):
    for number in range(2):
        with h5py.File(tmp_path / f"{number}.npz", "w") as file:
            file["data/demo_0/actions"] = arrays(number)["action"]
            file["data/demo_0/obs/x"] = arrays(number)["obs"]
    for path, count in ((tmp_path, 2), (tmp_path / "*.npz", 2), (tmp_path / "1.npz", 1)):
        episodes = jaxtraj.load(path)
        assert (episodes.info["format"], len(episodes)) == ("robomimic", count)
        np.testing.assert_array_equal(episodes[-1]["action"], arrays(1)["action"])


def test_a_leftover_of_lerobot_v1_does_not_hide_the_files_beside_it(tmp_path):
    (tmp_path / "meta_data").mkdir()
    (tmp_path / "meta_data/info.json").write_text("{}")
    (tmp_path / "meta_data/episode_data_index.safetensors").touch()
    with pytest.raises(jaxtraj.FormatError, match="LeRobot v1"):
        jaxtraj.load(tmp_path)
    np.savez(tmp_path / "a.npz", **arrays(0))
    np.testing.assert_array_equal(jaxtraj.load(tmp_path)[0]["obs"], arrays(0)["obs"])


def test_a_pickle_in_a_folder_is_not_said_to_be_the_dataset(tmp_path):
    (tmp_path / "steps.json").write_text("[]")
    (tmp_path / "weights.pt").write_bytes(b"\x80\x04.")
    with pytest.raises(jaxtraj.FormatError, match=r"no dataset among 'steps.json'(?s:.*)If the ep"):
        jaxtraj.load(tmp_path)
