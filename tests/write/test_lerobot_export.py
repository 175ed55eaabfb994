"""Writing LeRobot datasets. `test_lerobot_export_peer.py` gives them to LeRobot itself."""

import errno
import json
import os
import shutil
import sys
import threading
import tracemalloc
import warnings

import numpy as np
import pytest
from builders.exports import COUNTERS, TASK, assert_statistics, contents, frames, tree, write
from helpers import ROOT, assert_same, flat, load, run_script

import jaxtraj
from jaxtraj.__main__ import main
from jaxtraj._write import episodes as to_write
from jaxtraj._write.lerobot import manifest, statistics, steps

pytest.importorskip("av")
pq = pytest.importorskip("pyarrow.parquet")


def assert_holds(path, trees, **arguments):
    episodes = load(path, exclude=COUNTERS, **arguments)
    assert len(episodes) == len(trees)
    for number, own in enumerate(trees):
        assert_same(episodes[number], own, atol=9)
    return episodes


def assert_global_statistics(path, trees):
    found = json.loads((path / "meta/stats.json").read_text())
    action = np.concatenate([own["action"] for own in trees])
    assert_statistics(found["action"], action, len(action))
    assert_statistics(found["index"], np.arange(len(action))[:, None], len(action))
    pixels = np.concatenate([own["obs"]["image"] for own in trees]).reshape(-1, 3)
    assert_statistics(found["observation.image"], pixels / 255, len(action))
    assert np.shape(found["observation.image"]["q01"]) == (3, 1, 1)


@pytest.mark.parametrize("fps", [10, 29.97, 0.5])
def test_values_and_statistics_come_back(tmp_path, fps, limits):
    limits(export_block_bytes=1000, save_block_bytes=20_000)
    trees = [tree(seed, length) for seed, length in enumerate([23, 1, 8])]
    for own in trees:
        numbers = np.arange(len(own["action"]))
        own["obs"] |= {
            "odd": frames(numbers + 2, 17, 33),
            "pose": own["action"][..., None] * [1, 2],
        }
        own |= {"reward": numbers.astype(np.float16), "done": numbers > 3}
        own["next"] = {"counts": np.stack([numbers, numbers + 60000], 1).astype(np.uint16)}
    write(tmp_path, trees, fps=fps)
    for cache in ("all", "none"):
        assert assert_holds(tmp_path, trees, cache=cache).info["fps"] == fps
    assert_global_statistics(tmp_path, trees)
    features = json.loads((tmp_path / "meta/info.json").read_text())["features"]
    assert {"observation.state", "next.reward", "next.done"} < set(features)
    assert [features[f"observation.{n}"]["dtype"] for n in ("image", "odd")] == ["video"] * 2
    row = pq.read_table(tmp_path / "meta/episodes/chunk-000/file-000.parquet").to_pylist()[0]
    own = {key.split("/")[2]: row[key] for key in row if key.startswith("stats/observation.pose/")}
    assert_statistics(own, trees[0]["obs"]["pose"].reshape(-1, 2), 23)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i1", "i8", "u1", "u2", "u8", "?"])
def test_quantiles_are_exact_without_room_to_sort(dtype, limits):
    limits(export_sorted_bytes=0, export_dims_at_a_time=2, export_values_at_a_time=100)
    values = np.random.default_rng(0).normal(size=(333, 3)) * [30, 1, 0]
    values = (np.abs(values) if dtype[0] in "u?" else values).round(1).astype(dtype)
    blocks = [("x", block) for block in np.split(values, [7, 200])]
    extent = statistics.Extent(333, 3, values.dtype)
    found = statistics.quantiles(lambda names: blocks, {"x": extent})["x"]
    for name, level in statistics.QUANTILES.items():
        np.testing.assert_allclose(found[name], np.quantile(values.astype(float), level, axis=0))


def test_a_lerobot_dataset_keeps_its_rate_names_and_changing_tasks(tmp_path):
    first, second = tmp_path / "first", tmp_path / "second"
    write(first, [tree(0), tree(1)], [{"task": "a"}, {"task": "b"}])
    table = pq.read_table(path := first / "data/chunk-000/file-000.parquet")
    column = table.column_names.index("task_index")
    pq.write_table(table.set_column(column, "task_index", [[1, 1, 0, 1, 1]]), path)
    info = json.loads((first / "meta/info.json").read_text()) | {"robot_type": "arm"}
    info["features"]["action"]["names"] = ["x", "y"]
    (first / "meta/info.json").write_text(json.dumps(info))
    (source := load(first)).save(second, format="lerobot")
    saved = load(second, keys=["*", "task_id"])
    assert [saved.tasks[n] for n in saved.steps()["task_id"]] == list("bbabb" + "b" * 5)
    for key in ("fps", "robot_type"):
        assert saved.info[key] == source.info[key]
    assert saved.info["names"]["action"] == source.info["names"]["action"] is not None


def test_the_rate_is_never_guessed_and_jpeg_is_refused(tmp_path):
    episodes = jaxtraj.from_episodes([tree(0)])
    with pytest.raises(ValueError, match="Pass `fps`"):
        episodes.save(tmp_path / "a", format="lerobot")
    with pytest.raises(ValueError, match="`jpeg` is for"):
        episodes.save(tmp_path / "a", format="lerobot", fps=5, jpeg=90)
    assert not list(tmp_path.iterdir())


def with_obs(**leaves):
    return tree(0) | {"obs": tree(0)["obs"] | leaves}


@pytest.mark.parametrize(
    ("own", "meta", "message"),
    [
        (with_obs(state=np.zeros((6, 3)), image=frames(range(6))), TASK, "terminal observations"),
        (with_obs(depth=np.ones((5, 16, 16, 1), np.uint16)), TASK, "'obs/depth' are stored exac"),
        (with_obs(grid=np.ones((5, 7, 7, 3), np.uint8)), TASK, "'obs/grid' are stored exactly"),
        (with_obs(held=np.ones(5, bool)), TASK, "'obs/held' are stored as float32"),
        (tree(0, action=np.ones((5, 2), int)), TASK, "integers of 'action'"),
        (with_obs(nothing=np.ones((5, 0))), TASK, "hold no values"),
        (with_obs(grip=np.ones((5, 1))), TASK, "'obs/grip' will load with shape"),
        (with_obs(**{"a.b": np.ones(5)}), TASK, "obs/a.b -> obs/a/b"),
        (with_obs(force=np.full(5, np.nan)), TASK, "'obs/force' are NaN"),
        (with_obs(hash=np.full(5, 2**63, np.uint64)), TASK, r"2\*\*63"),
        (tree(0) | {"obs": {"qpos": np.ones((5, 2))}}, TASK, "vector at 'obs/state'"),
        (tree(0), {"env_id": "Lift"}, "get 'Lift'"),
        (tree(0), {}, "get ''"),
    ],
)
def test_each_loss_is_told_once(tmp_path, own, meta, message):
    with pytest.warns(UserWarning, match=message) as caught:
        write(tmp_path, [own, own], meta)
    assert len(caught) == 1
    saved = load(tmp_path)
    assert saved.lengths.tolist() == [5, 5]
    for path in {"obs/depth", "obs/grid"} & set(saved.paths):
        np.testing.assert_array_equal(flat(saved[1])[path], flat(own)[path], strict=True)


def test_a_long_video_names_the_tolerance_that_it_needs(tmp_path):
    with pytest.warns(UserWarning, match="tolerance_s="):
        write(tmp_path, [tree(0)], fps=0.002)


def test_text_is_a_column(tmp_path):
    words = np.array(["öffne", "", "a", "b", "c"], object)
    write(tmp_path, [tree(0, note=words)])
    assert load(tmp_path, keys=["note"])[0]["note"].tolist() == words.tolist()


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"..": {"..": {"x": frames(range(5))}}}, "cannot have"),
        ({"a\\b": frames(range(5))}, "cannot have"),
        ({"x" * 300: frames(range(5))}, "cannot have"),
        ({"Cam": frames(range(5)), "cam": frames(range(5))}, "another leaf has too"),
        ({"observation": {"state": np.ones(5)}}, "another leaf has too"),
        ({"task": np.ones(5)}, "keeps for itself"),
        ({"wave": np.ones(5, complex)}, "no complex128"),
        ({"words": np.full((5, 2), "a", object)}, "one text"),
        ({"deep": np.ones((5, *[1] * 6))}, "6 axes"),
    ],
)
def test_what_cannot_be_held_is_refused_before_anything_is_written(tmp_path, more, message):
    with pytest.raises(jaxtraj.FormatError, match=message):
        write(tmp_path / "a/b", [tree(0, **more)])
    assert not contents(tmp_path)


def test_metadata_may_gain_keys_in_a_later_part_of_the_list(tmp_path, limits):
    limits(export_episodes_per_list=2, export_files_per_chunk=2)
    meta = [{"score": 1, "name": "a"}, {"seed": 3}, {"score": 0.5}, {"success": True}]
    meta = [TASK | own for own in [*meta, {"score": "high", "task": "push"}]]
    trees = [tree(seed) for seed in range(5)]
    write(tmp_path, trees, meta)
    saved = assert_holds(tmp_path, trees)
    assert [own.get("score") for own in saved.meta] == [1, None, 0.5, None, "high"]
    assert [saved.meta[0]["source_name"], saved.meta[1]["seed"]] == ["a", 3]
    assert [saved.meta[3]["success"], saved.meta[4]["task"]] == [True, "push"]
    first, *_, last = sorted(tmp_path.glob("meta/episodes/*/*"))
    assert pq.read_schema(first).equals(pq.read_schema(last))


def test_append(tmp_path):
    trees = [tree(seed, 4 + seed) for seed in range(4)]
    write(tmp_path, trees[:1])
    earlier = load(tmp_path, cache="none", exclude=COUNTERS)
    first, second = (jaxtraj.Writer(tmp_path, format="lerobot", append=True) for _ in range(2))
    with first, second:
        for writer, own, task in zip([first, second, first], trees[1:], "abc"):
            writer.add(own, {"task": task})
        with pytest.raises(jaxtraj.FormatError, match="the others have"):
            second.add(tree(0, extra=np.ones(5)), TASK)
        assert "q01" not in json.loads((tmp_path / "meta/stats.json").read_text())["action"]
    assert [own["task"] for own in assert_holds(tmp_path, trees).meta] == ["lift", *"abc"]
    assert_global_statistics(tmp_path, trees)
    assert_same(earlier[0], trees[0], atol=9)
    with pytest.raises(ValueError, match="has fps=10"):
        write(tmp_path, trees, append=True, fps=20)


def test_what_another_program_changed_is_left_alone(tmp_path):
    episodes = jaxtraj.from_episodes([tree(0)], meta=[TASK])
    write(path := tmp_path / "saved", [tree(1), tree(2)])
    episodes.save(path, format="lerobot", fps=10, overwrite=True)
    assert_holds(path, [tree(0)])
    listed = path / "meta/episodes/chunk-000/file-000.parquet"
    pq.write_table(pq.read_table(listed).replace_schema_metadata(), listed)
    (path / "README.md").write_text("Ours.")
    with pytest.raises(jaxtraj.FormatError, match="another program"):
        write(path, [tree(1)], append=True)
    with pytest.raises(FileExistsError, match="README.md.*another program"):
        episodes.save(path, format="lerobot", fps=10, overwrite=True)


@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_whole_episodes(tmp_path, monkeypatch):
    """The folder is copied before each rename, which is what a kill there would leave."""
    trees, path, moments, replace = [tree(0), tree(1), tree(2)], tmp_path / "saved", [], os.replace

    def copying(source, destination):
        moments.append((shutil.copytree(path, tmp_path / str(len(moments))), finished))
        replace(source, destination)

    with jaxtraj.Writer(path, format="lerobot", fps=10) as writer, monkeypatch.context() as patch:
        patch.setattr(os, "replace", copying)
        for finished in range(2):
            writer.add(trees[finished], {"task": str(finished)})
    assert len(moments) == 12
    for copy, finished in moments:
        count = sum(pq.read_metadata(p).num_rows for p in copy.glob("meta/episodes/*/*.parquet"))
        assert count - finished in (0, 1)
        if finished:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*but meta/info.json counts")
                assert_holds(copy, trees[:count])
        write(copy, trees[2:], append=True)
        assert assert_holds(copy, trees[:count] + trees[2:]).meta[-1]["task"] == "lift"
        assert_global_statistics(copy, trees[:count] + trees[2:])
        assert not list(copy.rglob("*.partial"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a limit on the size of files")
def test_a_full_disk_leaves_the_dataset_as_it_was(tmp_path):
    code = """
        import pathlib, resource, signal, numpy as np, jaxtraj
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        rng, hard = np.random.default_rng(0), resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        def episode(length, noise):
            image = rng.integers(noise, size=(length, 32, 32, 3), dtype=np.uint8)
            state = rng.normal(size=(length, 40))
            return {"obs": {"state": state, "image": image}, "action": state[:, :2]}
        def contents():
            return {p: p.read_bytes() for p in pathlib.Path("saved").rglob("*") if p.is_file()}
        with jaxtraj.Writer("saved", format="lerobot", fps=10) as writer:
            writer.add(episode(3, 1), {"task": "a"})
            before = contents()
            # Too large are the video, the table, and then the list.
            for limit, own in (60_000, (120, 255)), (60_000, (300, 1)), (10_000, (2, 1)):
                resource.setrlimit(resource.RLIMIT_FSIZE, (limit, hard))
                try:
                    writer.add(episode(*own), {"task": "b"})
                except OSError as error:
                    print(error.errno, contents() == before)
            resource.setrlimit(resource.RLIMIT_FSIZE, (hard, hard))
            writer.add(episode(4, 1), {"task": "c"})
    """
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    output = run_script(tmp_path, code, cwd=tmp_path, env=environment)
    assert output.splitlines() == [f"{errno.EFBIG} True"] * 3
    saved = load(tmp_path / "saved")
    assert (saved.lengths.tolist(), list(saved.tasks)) == ([3, 4], ["a", "c"])


@pytest.mark.slow
def test_memory_is_bounded_and_cameras_are_encoded_at_once(tmp_path, monkeypatch, limits):
    limits(
        export_block_bytes=1 << 16,
        save_block_bytes=1 << 16,
        export_sorted_bytes=1 << 16,
        export_values_at_a_time=1 << 14,
        default_threads=lambda: 2,
    )
    both, encode = threading.Barrier(2, timeout=30), steps.encode_video
    monkeypatch.setattr(steps, "encode_video", lambda *given: (both.wait(), encode(*given)))
    image = np.zeros((500, 64, 64, 3), np.uint8)
    obs = {"state": np.ones((500, 2)), "left": image, "right": image}
    own = {"obs": obs, "action": np.ones((500, 2)), "scan": np.ones((500, 1000, 2), np.int8)}
    write(tmp_path / "imports", [tree(0, top=frames(range(5)))])
    episodes = jaxtraj.from_episodes([own], meta=[TASK])
    tracemalloc.start()
    try:
        episodes.save(tmp_path / "saved", format="lerobot", fps=10)
        assert tracemalloc.get_traced_memory()[1] < image.nbytes / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("failing_row", [0, 3])
def test_a_source_that_fails_leaves_the_dataset_as_it_was(
    tmp_path, monkeypatch, failing_row, limits
):
    def failing(rows, start, stop, read=to_write.LeafRows.read):
        if len(rows.shape) == 3 and start >= failing_row:
            raise OSError(errno.EIO, "no frames")
        return read(rows, start, stop)

    write(tmp_path, [tree(0)])
    before = contents(tmp_path)
    limits(save_block_bytes=1)
    monkeypatch.setattr(to_write.LeafRows, "read", failing)
    with pytest.raises(OSError, match="no frames"):
        write(tmp_path, [tree(1)], append=True)
    assert contents(tmp_path) == before


def test_the_record_that_append_relies_on_keeps_its_form(tmp_path):
    """Datasets out there hold this, so a change needs a new version that still reads it."""
    own = {"obs": {"state": np.ones((2, 2), np.float32)}, "action": np.eye(2)}
    write(tmp_path, [own], TASK | {"seed": 1})
    listed = pq.read_schema(tmp_path / "meta/episodes/chunk-000/file-000.parquet")
    found = json.loads(listed.metadata[b"jaxtraj"])
    assert found.pop("declared") == json.loads((tmp_path / manifest.INFO).read_text())["features"]
    halves = {"min": [0, 0], "max": [1, 1], "mean": [0.5, 0.5], "std": [0.5, 0.5], "count": [2]}
    assert found.pop("moments")["action"] == halves
    assert found == {
        "version": 1,
        "fps": 10,
        "robot_type": None,
        "leaves": {"obs/state": [[2], "float32"], "action": [[2], "float64"]},
        "episodes": 1,
        "steps": 2,
        "meta_kinds": {"seed": "small"},
        "pixels": {},
    }
    assert json.loads((tmp_path / "meta/jaxtraj.json").read_text()) == {"version": 1}


@pytest.mark.filterwarnings("default")
def test_convert(tmp_path, capsys):
    source = ROOT / "examples/data/pickcube.h5"
    command = ["convert", str(source), str(tmp_path), "--to", "lerobot", "--limit", "2"]
    assert main([*command, "--fps", "20", "--rename", "obs/state=obs"]) == 0
    assert "terminal observations of 'obs/state'" in capsys.readouterr().err
    expected = load(source, limit=2).steps()["obs"]
    np.testing.assert_array_equal(load(tmp_path).steps()["obs"]["state"], expected)
