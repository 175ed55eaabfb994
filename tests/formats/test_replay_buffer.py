import json
import pickle
import shutil
import sys
import zipfile

import imagecodecs
import numcodecs
import numpy as np
import pytest
import zarr
from helpers import CACHE_MODES, assert_same, flat, load
from insides import forget_cached
from samples import write_sample
from samples.replay_buffer import LENGTHS, expected, stored_arrays, write_buffer, zipped

import jaxtraj
from jaxtraj._base.lru import LRU_CACHE, MAX_BYTES
from jaxtraj._containers.zarr.codecs import ChunkCodec


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_sample("replay_buffer.zarr", tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original.path, tmp_path / "buffer.zarr")


def assert_holds(episodes, trees):
    for found, tree in zip(episodes, trees, strict=True):
        assert_same(found, tree)


def edit(array_folder, **changes):
    path = array_folder / ".zarray"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def set_ends(folder, ends):
    meta = zarr.open_group(folder, zarr_format=2)["meta"]
    meta.create_array("episode_ends", data=np.array(ends), overwrite=True)


@pytest.mark.parametrize("name", ["dp_pusht.zarr", "dp_pusht.zarr.zip", "umi_like.zarr.zip"])
@pytest.mark.parametrize("cache", ["all", "none"])
def test_real_recordings(recording, name, cache):
    path = recording(f"recorded/zarr/{name}")
    truth = json.loads(path.with_name(f"{name}.expected.json").read_text())
    episodes = [flat(episode) for episode in load(path, cache=cache)]
    keys = {key: key if key == "action" else f"obs/{key}" for key in truth["leaves"]}
    assert sorted(episodes[0]) == sorted(keys.values())
    for key, leaf in truth["leaves"].items():
        values = [episode[keys[key]] for episode in episodes]
        assert list(map(len, values)) == truth["episode_lengths"]
        assert (values[0].dtype, list(values[0].shape[1:])) == (leaf["dtype"], leaf["shape"])
        sums = [part.sum(dtype=np.float64) for part in values]
        assert sums == pytest.approx(leaf["episode_sums"], rel=1e-4 if "lossy" in leaf else 1e-9)
        for part, means in zip(values, truth["frame_means"].get(key, ())):
            assert part.mean(axis=(1, 2, 3)) == pytest.approx(means, abs=0.1)


def test_windows_equal_those_of_the_sequence_sampler(recording):
    path = recording("recorded/zarr/dp_pusht.zarr")
    truth = json.loads(path.with_name(f"{path.name}.expected.json").read_text())["sequence_sampler"]
    episodes = load(path, keys=["step_id", "episode_id", "action"])
    # Its windows begin one step early, and run at most seven steps past the end.
    offsets = {"step_id": range(-1, 15), "action": [7]}
    source = jaxtraj.WindowSource(episodes, offsets)
    windows = source.take(np.arange(len(source)))
    kept = windows["mask"]["action"][:, 0]
    assert windows["step_id"][kept].tolist() == truth["frames"]
    assert windows["episode_id"][kept].tolist() == truth["episode"]


COMPRESSORS = [None, "blosc", "zstd", "lz4", "zlib", "gzip", "bz2", "lzma"]


@pytest.mark.parametrize("seed", range(len(COMPRESSORS)))
def test_any_chunks_order_and_codec_give_the_written_values(tmp_path, seed):
    rng = np.random.default_rng(seed)
    lengths = rng.integers(1, 9, 5)
    values = rng.integers(1, 999, (lengths.sum(), 5, 3)).astype(rng.choice([">i4", "<f8", "<u2"]))
    write_buffer(
        tmp_path,
        {"state": values},
        lengths,
        chunks=tuple(rng.integers([2, 2, 2], [14, 7, 5]).tolist()),
        order=str(rng.choice(["C", "F"])),
        compressors=COMPRESSORS[seed] and {"id": COMPRESSORS[seed]},
        filters=[numcodecs.Delta(values.dtype)] if seed % 3 == 2 else None,
        chunk_key_encoding={"name": "v2", "separator": "./"[seed % 2]},
    )
    values = values.astype(values.dtype.newbyteorder("="))
    assert_holds(load(tmp_path), expected({"state": values}, lengths))
    source = pickle.loads(pickle.dumps(jaxtraj.StepSource(load(tmp_path, cache="none"))))
    rows = rng.integers(0, len(values), 20)
    assert_same(source.take(rows)["obs"], {"state": values[rows]})


def test_shards_groups_text_and_episode_meta(tmp_path):
    values = np.arange(1, 28, dtype=np.float32).reshape(9, 3)
    write_buffer(tmp_path / "3", {"action/arm": values}, [4, 5], 2, zarr_format=3, shards=(6, 3))
    assert_same(load(tmp_path / "3").steps(), {"action/arm": values})

    words = np.array(list("abcdéfghi"))
    write_buffer(tmp_path / "2", {"action": values, "hand/pos": values, "word": words}, [4, 5])
    group = zarr.open_group(tmp_path / "2")
    group["meta"].create_array("operator", data=np.array([7, 8]))
    group.attrs["fps"] = 10
    episodes = load(tmp_path / "2", keys=["*", "obs/word"])
    assert list(episodes.paths) == ["action", "obs/hand/pos", "obs/word"]
    assert episodes[1]["obs"]["word"].tolist() == list("éfghi")
    assert [(meta["operator"], meta["success"]) for meta in episodes.meta] == [(7, None), (8, None)]
    assert episodes.info["fps"] == 10


@pytest.mark.parametrize("cache", ["all", "disk"])
def test_a_load_decodes_each_chunk_once_and_keeps_none(tmp_path, cache, count_calls):
    lengths = [40, 70, 3, 4, 5, 90, 60, 28]
    frames = np.arange(300, dtype=np.float32)[:, None] + np.zeros(1 << 14, np.float32)
    write_buffer(tmp_path, {"img": frames}, lengths, chunk_rows=64)
    calls = count_calls(ChunkCodec, "decode")
    forget_cached()
    assert_holds(load(tmp_path, cache=cache), expected({"img": frames}, lengths))
    assert len(calls) == 5 + 1  # And one for the episodes' ends.
    assert not LRU_CACHE.nbytes


def test_shared_chunks_stay_within_half_of_the_cache(original):
    LRU_CACHE.reset(400_000)
    try:
        episodes = load(original.path, cache="none")
        assert_holds([episodes[n] for n in (0, 2, 4)], original.episodes[::2])
        assert 0 < sum(slab.values.nbytes for slab, _ in LRU_CACHE._values.values()) <= 200_000
    finally:
        LRU_CACHE.reset(MAX_BYTES)


@pytest.mark.parametrize(
    ("name", "top"), [("b.zarr.zip", "b.zarr/"), ("b.ZARR.ZIP", ""), ("download", "")]
)
def test_archives_as_people_make_them(original, tmp_path, name, top):
    path = zipped(original.path, tmp_path / name, zipfile.ZIP_DEFLATED, top)
    assert_holds(load(path), original.episodes)


def test_a_download_beside_its_unpacked_copy_is_not_read_twice(original, folder):
    zipped(folder, folder.with_name("pusht.zip"), top="buffer.zarr/")
    assert_holds(load(folder.parent), original.episodes)


def test_bad_archives(original, tmp_path):
    data = zipped(original.path, path := tmp_path / "b.zarr.zip").read_bytes()
    path.write_bytes(data[: len(data) // 2])
    with pytest.raises(jaxtraj.FormatError, match=f"b.zarr.zip.*{len(data) // 2} bytes.*cut off"):
        load(path)
    at = data.index(b"data/img/2.0.0.0") + 200
    path.write_bytes(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
    with pytest.raises(jaxtraj.FormatError, match="'obs/img': chunk '2.0.0.0': its checksum"):
        load(path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing.*fill_missing"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_bytes(path.read_bytes()[:-9]), "bytes of.*cut off"),
        (lambda path: path.write_text("version https://git-lfs.github.com/spec/v1"), "LFS"),
        (lambda path: path.write_text("<!DOCTYPE html>" + " " * 900), "DOCTYPE html"),
        (lambda path: path.write_bytes(numcodecs.Blosc().encode(b"1" * 64)), "holds 64 bytes"),
        (lambda path: path.write_bytes(numcodecs.Blosc().encode(bytes(1 << 22))), "declares"),
    ],
)
def test_a_bad_chunk_is_named_and_costs_only_its_episodes(original, folder, damage, message):
    damage(folder / "data" / "img" / "1.0.0.0")
    with pytest.raises(jaxtraj.FormatError, match=f"'episode_0', key 'obs/img'.*0.0.*{message}"):
        load(folder)
    with pytest.warns(UserWarning, match="Skipped 2 "):
        assert_holds(load(folder, on_error="skip"), original.episodes[2:])
    assert len(load(folder, exclude="obs/img")) == len(LENGTHS)


@pytest.mark.parametrize("cache", CACHE_MODES)
def test_chunks_that_zarr_left_out_are_filled_on_request(tmp_path, cache):
    arrays = stored_arrays(np.random.default_rng(0), 12)
    arrays["img"][5:10] = 7
    folder = write_buffer(tmp_path / "b.zarr", arrays, [7, 5], fill_value=7)
    assert not (folder / "data" / "img" / "1.0.0.0").exists()
    trees = expected(arrays, [7, 5])
    assert_holds(load(folder, options={"fill_missing": True}, cache=cache), trees)
    with pytest.warns(UserWarning, match="lacks chunks such as 'data/img/1.0.0.0'"):
        assert_holds(load(zipped(folder, tmp_path / "b.zarr.zip"), cache="all"), trees)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_sparse_reward_from_zarr_3_loads_but_a_lost_chunk_does_not(tmp_path, zarr_format):
    arrays = {"action": np.arange(1, 33.0).reshape(16, 2), "reward": np.float32(np.arange(16) == 8)}
    folder = write_buffer(tmp_path / "b.zarr", arrays, [9, 7], zarr_format=zarr_format)
    with pytest.warns(UserWarning, match="lacks chunks such as 'data/reward/") as caught:
        assert_holds(load(folder), expected(arrays, [9, 7]))
    assert len(caught) == 1
    (folder / "data" / "action" / ("2.0" if zarr_format == 2 else "c/2/0")).unlink()
    shutil.rmtree(folder / "data" / "reward")
    with pytest.raises(jaxtraj.FormatError, match="'action': its chunk .* is missing"):
        load(folder)


def test_the_end_of_a_partial_download_is_not_filled_in(tmp_path, limits):
    limits(zarr_search_distance=2)
    arrays = {"action": np.arange(1, 41.0)}
    folder = write_buffer(tmp_path / "b.zarr", arrays, [5] * 8)
    for number in range(2, 8):
        (folder / "data" / "action" / str(number)).unlink()
    with pytest.warns(UserWarning, match="Skipped 6 "):
        assert_holds(load(folder, on_error="skip"), expected(arrays, [5, 5]))


def test_zarr_2_leaves_no_chunk_out(tmp_path):
    folder = write_buffer(tmp_path / "b.zarr", {"reward": np.float32(np.arange(16) == 8)}, [9, 7])
    header = folder / "data" / "reward" / ".zarray"
    header.write_text(json.dumps(json.loads(header.read_text()), sort_keys=True))
    with pytest.raises(jaxtraj.FormatError, match="'data/reward/0' is missing"):
        load(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": "|O", "filters": [{"id": "pickle"}]}, "'pickle' is refused"),
        ({"compressor": {"id": "pickle"}}, "'pickle' is refused"),
        ({"filters": [{"id": "delta", "dtype": "|O"}]}, "'delta' is refused"),
        ({"dtype": "|O"}, "neither numbers"),
        ({"dtype": "<M8[s]", "fill_value": 0}, "neither numbers"),
        ({"filters": [{"id": "astype", "encode_dtype": "|O"}]}, "'astype' is refused"),
        ({"dtype": "|O", "filters": [{"id": "vlen-utf8"}, {"id": "pickle"}]}, "'pickle' is ref"),
        ({"dtype": [["x", "<f4"]], "fill_value": None}, "neither numbers"),
        ({"shape": [3, 5]}, "no row for each"),
        ({"shape": [], "chunks": []}, "no row for each"),
    ],
)
def test_an_odd_array_is_left_out_unless_it_is_named_or_the_action(folder, changes, message):
    edit(folder / "data" / "state", **changes)
    with pytest.warns(UserWarning, match=f"left out 'obs/state'.*{message}") as caught:
        assert len(load(folder).paths) == 4
    assert len(caught) == 1
    with pytest.raises(jaxtraj.FormatError, match=f"'obs/state'.*{message}"):
        load(folder, keys=["obs/state"])
    assert len(load(folder, exclude="obs/state").paths) == 4
    edit(folder / "data" / "action", **changes)
    with pytest.raises(jaxtraj.FormatError, match="key 'action'"):
        load(folder, exclude="obs/state")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"chunks": [0, 5]}, "chunks|cannot interpret|does not decode"),
        ({"shape": [44, 5]}, "44 rows.*ends at 45"),
        ({"shape": [45, 10**12]}, "over the limit"),
        ({"chunks": [10**11, 5]}, "declares shape"),
    ],
)
def test_bad_metadata_costs_only_its_key(folder, changes, message):
    edit(folder / "data" / "state", **changes)
    with pytest.raises(jaxtraj.FormatError, match=f"'obs/state'.*({message})"):
        load(folder)
    assert len(load(folder, exclude="obs/state").paths) == 4


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda f: set_ends(f, LENGTHS), "episode 2 would end at row 2"),
        (lambda f: set_ends(f, [-1, 45]), "episode 0 would end"),
        (lambda f: set_ends(f, [6.5, 45]), "one integer for each"),
        (lambda f: set_ends(f, np.zeros(0, int)), "no episodes"),
        (lambda f: set_ends(f, [6, 50]), "'episode_1'.*rows 6 to 50.*only 45"),
        (lambda f: shutil.rmtree(f / "meta"), "episode_ends.*missing"),
        (lambda f: shutil.rmtree(f / "data"), "no array under"),
        (lambda f: (f / "meta/episode_ends/0").unlink(), "episode_ends.*missing"),
        (lambda f: (f / "data/img/0.0.0.0").write_text("<html>" + " " * 900), "img.*web page"),
        (lambda f: (f / "data/img/.zarray").unlink(), "obs/img.*no `.zarray`"),
        (lambda f: (f / "data/img/.zarray").write_text("{"), "obs/img.*not valid JSON"),
        (lambda f: [file.unlink() for file in f.rglob(".z*")], "no `.zarray`"),
        (lambda f: (f / "data/loop").symlink_to(f / "data"), "cycle"),
    ],
)
def test_bad_buffers(folder, damage, message):
    damage(folder)
    with pytest.raises(jaxtraj.FormatError, match=f"buffer.zarr.*{message}"):
        load(folder)


def test_the_disk_cache_follows_the_episode_ends(original, folder):
    frames = np.concatenate([tree["obs/img"] for tree in original.episodes])
    for start in (6, 7):
        set_ends(folder, [start, start + 2, 45])
        [episode] = load(folder, where=lambda meta: meta["id"] == 1, cache="disk")
        np.testing.assert_array_equal(episode["obs"]["img"], frames[start : start + 2])


def test_unfinished_and_empty_episodes_are_left_out(original, folder):
    set_ends(folder, [6, 6, 19])
    with pytest.warns(UserWarning, match="unfinished episode|no steps") as caught:
        assert_holds(load(folder), original.episodes[:2])
    assert len(caught) == 2


@pytest.mark.parametrize("codec", ["jpegxl", "jpeg2k", "png"])
def test_image_codecs_and_their_absence(original, folder, monkeypatch, codec):
    frames = np.concatenate([tree["obs/img"] for tree in original.episodes]).astype(np.uint8)
    settings = {"id": f"imagecodecs_{codec}", "level": 99, "retired_option": None}
    edit(folder / "data/img", chunks=[1, 32, 32, 3], dtype="|u1", compressor=settings)
    lossless = {"jpegxl": {"lossless": True, "effort": 1}, "jpeg2k": {"reversible": True}}
    for row, frame in enumerate(frames):
        data = getattr(imagecodecs, f"{codec}_encode")(frame, **lossless.get(codec, {}))
        (folder / f"data/img/{row}.0.0.0").write_bytes(data)
    np.testing.assert_array_equal(load(folder).steps()["obs"]["img"], frames)
    (folder / f"data/img/{row}.0.0.0").write_bytes(data[:-100])
    with pytest.raises(jaxtraj.FormatError, match=f"chunk '{row}.0.0.0': it does not decode"):
        load(folder)

    monkeypatch.setitem(sys.modules, "imagecodecs", None)
    with pytest.raises(ImportError, match="'obs/img'.*pip install imagecodecs"):
        load(folder)
    assert len(load(folder, exclude="obs/img").paths) == 4


def test_without_the_extra(original, monkeypatch):
    monkeypatch.setitem(sys.modules, "zarr", None)
    with pytest.raises(ImportError, match=r"jaxtraj\[zarr\]"):
        load(original.path)


def test_folders_that_are_no_arrays_do_not_fail_a_load(original, folder):
    (folder / "data/notes").mkdir()
    (folder / "data/notes/todo.txt").write_text("calibrate")
    with pytest.warns(UserWarning, match="left out 'obs/notes'"):
        assert_holds(load(folder), original.episodes)


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
@pytest.mark.skipif(not hasattr(np.dtypes, "StringDType"), reason="It is written with NumPy 2.")
def test_text_loads_only_when_named_and_never_fails_the_rest(tmp_path, zarr_format):
    words = ["pick", "", "öffne die Tür", *"abcdef"]
    arrays = {"action": np.arange(1.0, 10), "say": np.array(words, np.dtypes.StringDType())}
    folder = write_buffer(tmp_path / "b.zarr", arrays, [4, 5], 3, zarr_format)
    group = zarr.open_group(folder)
    group["meta"].create_array("task", data=arrays["say"][[0, 2]])
    group["data"].create_array("short", data=arrays["say"][:2])
    for cache in CACHE_MODES:
        episodes = load(folder, keys=["action", "obs/say"], cache=cache)
        assert pickle.loads(pickle.dumps(episodes)).steps()["obs"]["say"].tolist() == words
    assert [meta["task"] for meta in episodes.meta] == ["pick", "öffne die Tür"]

    (folder / "data/say" / ("2" if zarr_format == 2 else "c/2")).unlink()
    assert list(load(folder).paths) == ["action"]
    for key, message in [("obs/say", "is missing"), ("obs/short", "it has 2 rows")]:
        with pytest.raises(jaxtraj.FormatError, match=f"'{key}'.*{message}"):
            load(folder, keys=["action", key])
    filled = load(folder, keys="obs/say", options={"fill_missing": True})
    assert filled.steps()["obs"]["say"].tolist() == [*words[:6], "", "", ""]


def test_videos_beside_the_buffer_are_mentioned(original, tmp_path):
    shutil.copytree(original.path, tmp_path / "replay_buffer.zarr")
    (tmp_path / "videos/0").mkdir(parents=True)
    (tmp_path / "videos/0/0.mp4").write_bytes(b"video")
    for path in (tmp_path, tmp_path / "replay_buffer.zarr"):
        with pytest.warns(UserWarning, match="videos in .*videos are passed over") as caught:
            assert_holds(load(path), original.episodes)
        assert len(caught) == 1
    assert len(load(tmp_path, keys=["action", "obs/state"]).paths) == 2


def test_labels_and_future_states_are_no_observations(tmp_path):
    seen = ["state", "last_action", "prevAction", "interaction_force", "robot0_demo_start_pose"]
    kept_out = ["action", "actions", "base_action", "leftAction0", "arm/action", "next_state"]
    kept_out += ["eef_pos_next", "robot0_demo_end_pose"]
    paths = {name: f"obs/{name}" for name in [*seen, "obs/q"]} | {name: name for name in kept_out}
    paths |= {"obs/next_v": "obs_next_v", "next_obs/q": "next_obs/obs/q"}
    rng = np.random.default_rng(0)
    arrays = {name: rng.normal(size=(9, 2)) for name in paths}
    folder = write_buffer(tmp_path / "b.zarr", arrays, [4, 5])
    episodes = load(folder, keys=["*", "next_obs"])
    assert_same(episodes.steps(), {paths[name]: values for name, values in arrays.items()})
    moved_back = eval(f"load(folder, {episodes.info['corrections'][0]['undo']})")
    assert set(moved_back.paths) == {"action", *(f"obs/{x}" for x in arrays if x != "action")}
    for unchanged in (moved_back, load(folder, keys=["obs/state", "action"])):
        assert "corrections" not in unchanged.info


def test_a_session_without_episodes_is_left_out(tmp_path):
    for name, lengths in (("a", [3, 2]), ("b", []), ("c", [4])):
        write_buffer(tmp_path / name / "d.zarr", {"action": np.ones((sum(lengths), 2))}, lengths)
    with pytest.warns(UserWarning, match="no episodes: .*b/d.zarr"):
        assert load(tmp_path).lengths.tolist() == [3, 2, 4]
    with pytest.raises(jaxtraj.FormatError, match="no episodes"):
        load(tmp_path / "b")
