"""A save gives the same files whoever runs its tasks, wherever to, and however it is cut short."""

import concurrent.futures
import json
import os
import pickle
import shutil
import uuid
import warnings

import fsspec
import h5py
import numpy as np
import pytest
from builders.exports import frames
from executors import Unkind, run_sent
from helpers import ROOT, assert_all_same, load

import jaxtraj
from jaxtraj.__main__ import main
from jaxtraj._io.destination import Bucket, Destination
from jaxtraj._io.locations import Location
from jaxtraj._io.remote.buckets import FsspecStore
from jaxtraj._io.remote.files import RemoteFile

COUNT = 6
FORMATS = {"arrays": {"jpeg": 90}, "lerobot": {"format": "lerobot"}}
FLAGS = {"arrays": ["--jpeg", "90"], "lerobot": ["--to", "lerobot"]}
each_format = pytest.mark.parametrize("format", FORMATS)
on_disk = pytest.mark.parametrize("out", ["disk"], indirect=True)


def tree(number):
    rows = np.full((3 + number % 3, 2), number, np.float32)
    image = frames(10 * number + np.arange(len(rows)))
    return {"obs": {"state": rows + 0.5, "image": image}, "action": rows}


@pytest.fixture
def source(tmp_path):
    """On the disk, with frames that no task has to be sent."""
    meta = [{"task": f"task {n % 2}", "late": n if n > 3 else None} for n in range(COUNT)]
    episodes = jaxtraj.from_episodes(list(map(tree, range(COUNT))), meta=meta)
    episodes.save(tmp_path / "source", jpeg=100, fps=10)
    return tmp_path / "source"


class Folder:
    """Somewhere to save to."""

    def __init__(self, url, options):
        self.url, self.options = url, {"storage_options": options}
        self.client, self.path = fsspec.url_to_fs(url, use_listings_cache=False, **options)
        pairs = [f"{key}={value}" for key, value in options.items()]
        self.flags = ["--storage-options", *pairs] if pairs else []

    def files(self):
        found = self.client.find(self.path)
        return {path[len(self.path) + 1 :]: self.client.cat_file(path) for path in found}


@pytest.fixture(params=["disk", pytest.param("s3", marks=pytest.mark.slow)])
def out(request, tmp_path):
    if request.param == "disk":
        return Folder(str(tmp_path / "out"), {})
    options = request.getfixturevalue(request.param)
    return Folder(f"{request.param}://lab/{uuid.uuid4().hex}", options)


def assert_as_in_one_process(out, source, format):
    """Byte for byte. A bucket's summaries also have its own names for the files' versions."""
    load(source).save(expected := source.with_name(uuid.uuid4().hex), **FORMATS[format])
    found, expected_files = out.files(), Folder(str(expected), {}).files()
    assert found.keys() == expected_files.keys()
    for name in (name for name in found if not (out.flags and name.endswith(".summary"))):
        assert found[name] == expected_files[name], name
    assert_all_same(load(out.url, stream=True, **out.options), load(expected))


def spoil(source, number):
    with h5py.File(source / f"episode_{number:06}.h5", "r+") as file:
        file["obs/image/jpeg"][file["obs/image/offsets"][1] :] = 0


@each_format
@on_disk
def test_tasks_may_run_backwards_twice_and_late(source, out, format, limits):
    limits(export_episodes_per_list=4)
    load(source).save(out.url, executor=(executor := Unkind()), **FORMATS[format], **out.options)
    for sent in executor.sent:
        run_sent(sent)
    assert_as_in_one_process(out, source, format)


@pytest.mark.parametrize("sorted_bytes", [1 << 20, 100])
def test_an_export_to_a_bucket_keeps_one_episode_on_the_disk(
    source, tmp_path, monkeypatch, limits, sorted_bytes
):
    def put(store, name, *arguments):
        held.append(len([path for path in (tmp_path / "tmp").rglob("*") if path.is_file()]))
        return upload(store, name, *arguments)

    def get(store, file, *arguments):
        held.append(len(list((tmp_path / "tmp").rglob("*"))))
        return download(store, file, *arguments)

    limits(export_sorted_bytes=sorted_bytes, export_block_bytes=100)
    held, upload, download = [], FsspecStore.put, FsspecStore.get
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "tmp"))
    monkeypatch.setattr(FsspecStore, "put", put), monkeypatch.setattr(FsspecStore, "get", get)
    out, episodes = Folder(f"memory://{uuid.uuid4().hex}", {}), load(source)
    episodes.save(out.url, format="lerobot", executor=Unkind())
    assert max(held) == 2  # A table and a video.
    found = json.loads(out.client.cat_file(f"{out.path}/meta/stats.json"))
    for name, values in ("action", episodes.steps()["action"]), ("index", np.arange(24)[:, None]):
        for key, q in ("q01", 0.01), ("q50", 0.5), ("q90", 0.9):
            np.testing.assert_allclose(found[name][key], np.quantile(values, q, axis=0), rtol=1e-6)


@pytest.mark.slow
@each_format
def test_cloud_storage(source, gs, format):
    out = Folder(f"gs://lab/{uuid.uuid4().hex}", gs)
    load(source).save(out.url, **FORMATS[format], **out.options)
    assert_as_in_one_process(out, source, format)


@each_format
def test_resuming_does_only_what_is_missing(source, out, format):
    options = FORMATS[format] | out.options
    with pytest.raises(concurrent.futures.BrokenExecutor):
        load(source).save(out.url, executor=Unkind(most=2), **options)
    with pytest.raises(jaxtraj.FormatError, match=r"lacks 4 of 6 episodes \(0 to 3\).*resume"):
        load(out.url, **out.options)
    with pytest.raises(FileExistsError, match="not finished.*resume=True"):
        load(source).save(out.url, **options)
    for tasks in (4 + 1, 0):
        episodes, executor = load(source, cache="low_dim"), Unkind()
        episodes.save(out.url, executor=executor, resume=True, **options)
        assert len(executor.sent) == tasks
    assert_as_in_one_process(out, source, format)


def brighter(amount):
    return lambda path: load(path, cache="low_dim").map({"obs/image": lambda x: x + amount})


@pytest.mark.parametrize(
    "other",
    [
        lambda path: brighter(1)(path)[::-1],
        lambda path: brighter(1)(path).trim(start=1),
        lambda path: brighter(1)(path).with_meta(success=[True] * COUNT),
        lambda path: brighter(1)(path).map({"action": np.negative}),
        lambda path: (spoil(path, 2), brighter(1)(path))[1],
        brighter(2),
    ],
)
def test_other_data_or_options_are_not_resumed(source, tmp_path, other):
    def assert_refused(words):
        before = Folder(str(out), {}).files()
        with pytest.raises(FileExistsError, match=words):
            begun.save(out, jpeg=80, resume=True)
        with pytest.raises(FileExistsError, match=words):
            other(shutil.copytree(source, tmp_path / words)).save(out, jpeg=90, resume=True)
        assert Folder(str(out), {}).files() == before

    out, begun = tmp_path / "out", brighter(1)(source)
    with pytest.raises(concurrent.futures.BrokenExecutor):
        begun.save(out, jpeg=90, executor=Unkind(most=1))
    assert_refused("other data or options")
    brighter(1)(shutil.copytree(source, tmp_path / "moved")).save(out, jpeg=90, resume=True)
    assert_refused("not saved from the same data")


@each_format
@on_disk
def test_shards_finish_in_any_order_with_no_further_step(source, out, format, capsys):
    def convert(shard):
        return main(["convert", str(source), out.url, "--shard", shard, *FLAGS[format], *out.flags])

    assert [convert("2/3"), convert("0/3"), convert("2/3"), convert("3/3")] == [0, 0, 0, 2]
    assert "waits for 2 episodes" in capsys.readouterr().out
    with pytest.raises(jaxtraj.FormatError, match=r"lacks 2 of 6 episodes \(1, 4\)"):
        load(out.url, **out.options)
    assert [convert("1/3"), convert("0/3")] == [0, 0]
    assert_as_in_one_process(out, source, format)


@each_format
def test_shards_that_begin_and_end_together(source, out, format):
    command = ["convert", str(source), out.url, *FLAGS[format], *out.flags, "--shard"]
    with concurrent.futures.ThreadPoolExecutor(6) as pool:
        assert list(pool.map(lambda n: main([*command, f"{n % 3}/3"]), range(6))) == [0] * 6
    assert_as_in_one_process(out, source, format)


def test_a_twin_may_clear_the_work_folder_while_it_is_listed(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    (work / "part").touch()
    (tmp_path / "done").touch()
    link_target = Location.link_target

    def cleared(location):
        if location.name == "part":
            shutil.rmtree(work)
        return link_target(location)

    monkeypatch.setattr(Location, "link_target", cleared)
    assert "done" in Destination(str(tmp_path)).names()


@each_format
def test_a_job_that_met_damage_goes_on_with_skipping(source, out, format, tmp_path, limits):
    limits(export_episodes_per_list=2)
    kept = [0, 2, 3, 4]
    load(source)[kept].save(tmp_path / "expected", **FORMATS[format])
    spoil(source, 1), spoil(source, 5)
    episodes, options = load(source, cache="low_dim"), FORMATS[format] | out.options
    with pytest.raises(jaxtraj.FormatError, match="episode_000001.h5"):
        episodes.save(out.url, resume=True, **options)
    with pytest.warns(UserWarning, match="Skipped 2"):
        episodes.save(out.url, resume=True, on_error="skip", executor=Unkind(), **options)
    files = out.files()
    [record] = [json.loads(data) for name, data in files.items() if name.endswith("jaxtraj.json")]
    assert [entry["episode"] for entry in record["skipped"]] == ["episode_1", "episode_5"]
    assert all("obs/image" in entry["reason"] for entry in record["skipped"])
    keys = ["*", "index", "episode_index"] if format == "lerobot" else None
    expected = load(tmp_path / "expected", keys=keys)
    assert_all_same(load(out.url, keys=keys, **out.options), expected)
    if format == "lerobot":
        assert files["meta/stats.json"] == (tmp_path / "expected/meta/stats.json").read_bytes()
    if not out.flags:
        with jaxtraj.Writer(out.url, format=format, append=True) as writer:
            writer.add(tree(9), {"task": "more"})
        found = load(out.url, keys=keys)
        assert_all_same(found[:4], expected)
        assert [episode["action"][0, 0] for episode in found] == [*kept, 9]


@each_format
def test_only_what_we_wrote_is_overwritten(source, out, format):
    episodes, options = load(source), FORMATS[format] | out.options
    with pytest.raises(concurrent.futures.BrokenExecutor):
        episodes[::-1].save(out.url, executor=(lost := Unkind(most=2)), **options)
    for state in ("unfinished", "whole"):
        out.client.pipe_file(f"{out.path}/notes.txt", state.encode())
        before = out.files()
        with pytest.raises(FileExistsError, match="also holds 'notes.txt'"):
            episodes.save(out.url, overwrite=True, **options)
        assert out.files() == before
        out.client.rm_file(f"{out.path}/notes.txt")
        episodes.save(out.url, overwrite=True, **options)
    with pytest.raises(FileExistsError, match="not the folder in which this job began"):
        run_sent(lost.sent[0])
    assert_as_in_one_process(out, source, format)
    with pytest.raises(FileExistsError, match="loaded from"):
        load(out.url, **out.options).save(out.url, overwrite=True, **options)


@each_format
@pytest.mark.parametrize(
    "kind", ["memory", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("s3", "gs"))]
)
def test_a_failed_overwrite_in_a_bucket_loses_nothing(source, format, kind, request, monkeypatch):
    given = {} if kind == "memory" else request.getfixturevalue(kind)
    out = Folder(f"{kind}://lab/{uuid.uuid4().hex}", given)
    episodes, options = load(source), FORMATS[format] | out.options
    episodes[:0:-1].save(out.url, **out.options)
    old, new = out.files(), episodes[:4]
    with pytest.raises(concurrent.futures.BrokenExecutor):
        new.save(out.url, overwrite=True, executor=Unkind(most=3), **options)
    assert old.items() <= out.files().items()
    assert_all_same(load(out.url, stream=True, **out.options), episodes[:0:-1])
    with pytest.raises(FileExistsError, match="not saved from the same data"):
        episodes.save(out.url, resume=True, **options)

    def cut_short(bucket, stage, names):
        copy(bucket, stage, names[:2])
        raise KeyboardInterrupt

    copy, executor = Bucket.copy_from, Unkind()
    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "copy_from", cut_short)
        with pytest.raises(KeyboardInterrupt):
            new.save(out.url, resume=True, executor=executor, **options)
    with pytest.raises(jaxtraj.FormatError, match="not finished.*resume=True"):
        load(out.url, **out.options)
    new.save(out.url, resume=True, executor=executor, **options)
    assert len(executor.sent) == 1 + 1  # The missing task and the merge, in the first of the two.
    new.save(expected := source.with_name("expected"), **FORMATS[format])
    assert out.files().keys() == Folder(str(expected), {}).files().keys()
    assert_all_same(load(out.url, stream=True, **out.options), load(expected))


@each_format
def test_overwriting_after_a_copy_was_cut_short_keeps_a_whole_dataset(source, format, monkeypatch):
    url, episodes, copy = f"memory://{uuid.uuid4().hex}", load(source), Bucket.copy_from
    episodes[:2].save(url)

    def cut_short(bucket, stage, names):
        copy(bucket, stage, names[:2])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Bucket, "copy_from", cut_short)
        with pytest.raises(KeyboardInterrupt):
            episodes[2:5].save(url, overwrite=True, **FORMATS[format])
    with pytest.raises(concurrent.futures.BrokenExecutor):
        episodes[::-1].save(url, overwrite=True, executor=Unkind(most=2))
    assert [episode["action"][0, 0] for episode in load(url, stream=True)] == [2, 3, 4]
    episodes[::-1].save(url, resume=True)
    assert_all_same(load(url, stream=True), episodes[::-1])


def overwrite_during_uploads(old, new, path, format):
    """All that the tasks of `old` wrote lands only when `new` has taken their folder over."""

    class Overtaken(Unkind):
        def work(self):
            if landing.exists():
                shutil.copytree(landing, path, dirs_exist_ok=True)
                shutil.rmtree(landing)
            super().work()

    with pytest.raises(concurrent.futures.BrokenExecutor):
        old.save(path, executor=Unkind(most=len(old)), **FORMATS[format])
    landing = shutil.copytree(path, path.with_name("landing"), ignore=lambda *_: ["job.json"])
    new.save(path, executor=Overtaken(), overwrite=True, **FORMATS[format])


@each_format
def test_uploads_of_an_overwritten_job_are_not_taken_for_ours(source, tmp_path, format):
    episodes, path = load(source), tmp_path / "out"
    overwrite_during_uploads(episodes[::-1], episodes, path, format)
    assert_as_in_one_process(Folder(str(path), {}), source, format)


@each_format
def test_one_that_would_be_a_further_episode_is_named(source, tmp_path, format):
    episodes, path = load(source), tmp_path / "out"
    with pytest.raises(FileExistsError, match=r"also holds '[^']*005\.(h5|parquet)'") as error:
        overwrite_during_uploads(episodes, episodes[:5], path, format)
    (path / str(error.value).split("'")[1]).unlink()
    episodes[:5].save(path, resume=True, **FORMATS[format])
    assert [episode["action"][0, 0] for episode in load(path)] == [0, 1, 2, 3, 4]


def test_a_slow_twin_leaves_a_table_that_was_numbered_anew(source, tmp_path, monkeypatch):
    from jaxtraj._write.lerobot import layout

    spoil(source, 0)
    path, executor, aside = tmp_path / "out", Unkind(), tmp_path / "part"
    quantiles, steps = layout.stored_quantiles, layout.StepsWriter

    def after_renumbering(*arguments):
        """The twin of the last task began when that had no part yet."""
        (part := max(path.rglob("*.part"))).rename(aside)
        monkeypatch.setattr(layout, "StepsWriter", lambda *own: aside.rename(part) and steps(*own))
        run_sent(executor.sent[COUNT - 1])
        return quantiles(*arguments)

    monkeypatch.setattr(layout, "stored_quantiles", after_renumbering)
    with pytest.warns(UserWarning, match="Skipped 1"):
        load(source, cache="low_dim").save(
            path, format="lerobot", on_error="skip", executor=executor
        )
    index = load(path, keys=["action", "index"]).steps()["index"]
    assert index.tolist() == list(range(len(index)))


def test_a_function_that_differs_after_the_first_step_is_not_resumed(source, tmp_path):
    episodes = load(source, cache="none")
    episodes.map({"action": lambda x: x * 2}).save(tmp_path / "out")
    with pytest.raises(FileExistsError, match="not saved from the same data"):
        episodes.map({"action": lambda x: x * 3}).save(tmp_path / "out", resume=True)


@pytest.mark.slow
def test_a_source_is_not_overwritten_under_another_spelling(source, s3):
    out = Folder(f"s3://lab/{uuid.uuid4().hex}", s3)
    load(source)[:1].save(out.url, **out.options)
    streamed = load(out.url.replace("s3:", "s3a:"), stream=True, **out.options)
    with pytest.raises(FileExistsError, match="loaded from"):
        streamed.save(out.url, overwrite=True, **out.options)


def test_the_hubs_token_goes_to_no_bucket(source, server, monkeypatch):
    given, connect = [], fsspec.url_to_fs
    monkeypatch.setattr(fsspec, "url_to_fs", lambda url, **x: given.append(x) or connect(url, **x))
    options, top = server.options | {"token": "hf_dummy"}, f"memory://{uuid.uuid4().hex}"
    load(server.hub("source"), index=f"{top}/index", storage_options=options)
    flags = ["--storage-options", *(f"{key}={value}" for key, value in options.items())]
    assert main(["convert", server.hub("source"), f"{top}/out", *flags]) == 0
    assert given
    assert "hf_dummy" not in str(given)


def test_an_engine_that_logs_a_task_shows_no_key(source):
    class Logging(Unkind):
        def submit(self, fn, *arguments):
            assert "dummy-secret" not in repr(arguments)
            return super().submit(fn, *arguments)

    url, executor = f"memory://{uuid.uuid4().hex}", Logging()
    load(source).save(url, executor=executor, storage_options={"password": "dummy-secret"})
    assert b"dummy-secret" in executor.sent[0]


def test_a_number_that_is_used_again_is_not_read_from_the_summary(source, server):
    size = (last := source / "episode_000005.h5").stat().st_size
    last.unlink()
    manifest = json.loads((source / "jaxtraj.json").read_text())
    (source / "jaxtraj.json").write_text(json.dumps(manifest | {"episodes": None}))
    with jaxtraj.Writer(source, append=True, jpeg=10) as writer:
        writer.add(tree(8))
    assert last.stat().st_size <= size
    os.truncate(last, size)
    assert load(server.url("source"), stream=True)[5]["action"][0, 0] == 8


def test_a_folder_of_other_files_is_never_taken(source, out):
    out.client.makedirs(out.path, exist_ok=True)
    out.client.pipe_file(f"{out.path}/episode_000000.h5", b"mine")
    for how in ({}, {"resume": True}, {"overwrite": True}, {"executor": Unkind()}):
        with pytest.raises(FileExistsError):
            load(source).save(out.url, **how, **out.options)
    assert out.files() == {"episode_000000.h5": b"mine"}


@pytest.mark.slow
def test_of_two_who_find_a_prefix_free_one_gets_it(source, s3, monkeypatch):
    from s3fs import S3FileSystem

    out, put = Folder(f"s3://lab/{uuid.uuid4().hex}", s3), S3FileSystem._put_file
    job = f"{out.path}/jaxtraj.unfinished/job.json"

    async def second(client, *arguments, **options):
        await client._pipe_file(job, b"the first's")
        return await put(client, *arguments, **options)

    monkeypatch.setattr(S3FileSystem, "_put_file", second)
    with pytest.raises(FileExistsError, match="already exists"):
        load(source).save(out.url, **out.options)
    assert list(out.files().values()) == [b"the first's"]


@each_format
def test_a_task_has_no_frames_and_no_other_episodes(source, tmp_path, format):
    sizes = []
    for times in (1, 8):
        copies = [shutil.copytree(source, tmp_path / f"{times}-{n}") for n in range(times)]
        episodes = load(copies, cache="all", resize={"obs/image": (128, 128)})
        episodes.save(tmp_path / str(times), executor=(executor := Unkind()), **FORMATS[format])
        sizes.append(max(map(len, executor.sent[:-1])))
    assert sizes[1] < 1.1 * sizes[0] < episodes[0]["obs"]["image"][0].nbytes / 4


def test_a_task_has_only_its_own_clips_of_a_shared_video(tmp_path):
    path = tmp_path / "video"
    trees = [{"obs": {"state": np.ones((1, 2)), "image": frames([n])}} for n in range(12)]
    meta = [{"task": "a"}] * 12
    jaxtraj.from_episodes([x | {"action": np.ones((1, 2))} for x in trees], meta=meta).save(
        path, format="lerobot", fps=10
    )
    episodes = load(path, stream=True)
    episodes.save(tmp_path / "out", executor=(executor := Unkind()))
    assert_all_same(load(tmp_path / "out"), episodes)
    assert 0 < max(sent.count(b".mp4") for sent in executor.sent) < 6  # One, named a few times.


def test_a_worker_that_cannot_see_the_folder_says_so(source, tmp_path):
    class Elsewhere(Unkind):
        def work(self):
            shutil.rmtree(tmp_path / "out")
            super().work()

    with pytest.raises(OSError, match="a bucket or a shared file system"):
        load(source).save(tmp_path / "out", executor=Elsewhere())


def test_a_task_that_cannot_be_sent_leaves_the_path_free(source, tmp_path):
    with open(__file__, "rb") as stream, pytest.raises((TypeError, pickle.PicklingError)):  # noqa: PT012
        stream = stream.raw
        episodes = load(source, cache="low_dim").map({"obs/image": lambda x: x * stream.readable()})
        episodes.save(tmp_path / "out", executor=Unkind())
    load(source).save(tmp_path / "out")


def test_a_normaliser_goes_to_a_bucket_and_replaces_only_another(source, out):
    url, episodes = f"{out.url}/norm.json", load(source)
    for mode in ("standard", "minmax"):
        (norm := jaxtraj.Normalizer.fit(episodes, {"action": mode})).save(url, **out.options)
        assert jaxtraj.Normalizer.load(url, **out.options) == norm
    out.client.pipe_file(f"{out.path}/norm.json", b"mine")
    with pytest.raises(FileExistsError, match="left as it is"):
        norm.save(url, **out.options)
    with pytest.raises(FileNotFoundError):
        jaxtraj.Normalizer.load(f"{url}2", **out.options)
    assert out.files() == {"norm.json": b"mine"}


@pytest.mark.slow
def test_opening_takes_no_request_for_each_episode(s3, count_calls, limits):
    from s3fs import S3FileSystem

    limits(summary_bytes=150_000)
    out = Folder(f"s3://lab/{uuid.uuid4().hex}", s3)
    trees = [tree(n) | {"says": ["à", "b", "b", "c", ""][: 3 + n % 3]} for n in range(20)]
    (episodes := jaxtraj.from_episodes(trees)).save(out.url, **out.options)
    requests = count_calls(S3FileSystem, "_call_s3")
    streamed = load(out.url, stream=True, **out.options)
    assert 0 < len(requests) < 10
    assert_all_same(streamed, episodes)


@pytest.mark.parametrize("has_summaries", [True, False])
def test_a_stream_gives_what_the_files_hold_also_after_an_edit(source, server, has_summaries):
    with h5py.File(source / "episode_000002.h5", "r+") as file:
        file["action"][1] = 77
    with jaxtraj.Writer(source, append=True) as writer:
        writer.add(tree(9))
    for summary in () if has_summaries else source.glob("*.summary"):
        summary.unlink()
    streamed = load(server.hub("source"), stream=True, storage_options=server.options)
    assert_all_same(streamed, load(source))
    assert_all_same(load(server.url("source"), stream=True), load(source))  # It lists no checksum.


@pytest.mark.slow
def test_an_edit_shows_in_a_bucket_too(source, s3):
    with h5py.File(source / "episode_000002.h5", "r+") as file:
        file["action"][1] = 77
    out = Folder(f"s3://lab/{uuid.uuid4().hex}", s3)
    out.client.put(f"{source}/", out.path, recursive=True)
    assert_all_same(load(out.url, stream=True, **out.options), load(source))


@pytest.fixture(params=["web", pytest.param("s3", marks=pytest.mark.slow)])
def stream_of_many(request, source, server, limits):
    """Serves a copy of `source`, which counts as too many episodes to look at, and opens it."""
    limits(saved_listed_episodes=2, saved_asked_episodes=2)

    def opened(**options):
        if request.param == "web":
            return load(server.url("source"), stream=True, **options)
        out = Folder(f"s3://lab/{uuid.uuid4().hex}", request.getfixturevalue("s3"))
        out.client.put(f"{source}/", out.path, recursive=True)
        return load(out.url, stream=True, **out.options, **options)

    return opened


def test_many_episodes_are_looked_at_only_when_they_are_read(stream_of_many, source, count_calls):
    looks = count_calls(RemoteFile, "fetch"), count_calls(FsspecStore, "walk")
    streamed, expected = stream_of_many(), load(source)
    assert [len(own) for own in looks] == [3, 0]  # The manifest twice, and the summary.
    assert_all_same(pickle.loads(pickle.dumps(streamed)), expected)
    windows = (jaxtraj.WindowSource(x, {"action": range(2)}) for x in (streamed, expected))
    assert_all_same(*([*jaxtraj.batches(own, 4, seed=1, num_epochs=1)] for own in windows))
    streamed.save(source.with_name("again"), executor=Unkind())
    assert_all_same(load(source.with_name("again")), expected)


@pytest.mark.parametrize("keys", [["action"], ["obs/image"]])
@pytest.mark.parametrize("change", ["a value", "meta", "another episode", "removed"])
def test_no_summary_stands_in_for_a_file_that_has_changed(stream_of_many, source, change, keys):
    path = source / "episode_000002.h5"
    with h5py.File(path, "r+") as file:
        if change == "a value":
            file["action"][1] = 77
        elif change == "meta":
            file.attrs.modify("meta", file.attrs["meta"].replace("task 0", "task 7"))
    if change == "another episode":
        shutil.copy(source / "episode_000005.h5", path)
    elif change == "removed":
        path.unlink()
    streamed = stream_of_many(keys=keys)
    assert_all_same(streamed[3:], load(source / "episode_00000[345].h5", keys=keys))
    for read in (
        lambda: streamed[2],
        lambda: pickle.loads(pickle.dumps(streamed))[2],
        lambda: jaxtraj.stats(streamed, keys=keys, executor=Unkind()),
        lambda: [*jaxtraj.batches(jaxtraj.WindowSource(streamed, {}), 4, num_epochs=1)],
        lambda: jaxtraj.DeviceSource(jaxtraj.StepSource(streamed)),
        lambda: jaxtraj.concat([streamed, streamed]).trim(start=1).steps(),
        lambda: streamed.save(source.with_name("again")),
    ):
        with pytest.raises(OSError, match="000002.h5 is (missing|not the file).*on_error='skip'"):
            read()
    with warnings.catch_warnings(action="ignore"):
        assert_all_same(stream_of_many(on_error="skip"), load(source, on_error="skip"))


def test_episodes_that_were_appended_to_many_are_found(stream_of_many, source):
    with jaxtraj.Writer(source, append=True) as writer:
        writer.add(tree(9))
    assert_all_same(stream_of_many(), load(source))


@pytest.mark.parametrize("damage", ["a value", "a flag"])
def test_a_damaged_summary_is_named(source, server, damage):
    data = bytearray((summary := source / "episodes_000000.summary").read_bytes())
    if damage == "a value":
        data = data.replace(np.float32(2.5).tobytes(), bytes(4))
    else:
        data[data.rindex(b"PK\1\2") + 8] |= 1  # It says that a member is encrypted.
    summary.write_bytes(data)
    with pytest.raises(jaxtraj.FormatError, match="000000.summary.*Restore it, or remove it"):
        load(server.url("source"), stream=True)


def test_version_2_stays_readable(server):
    """It was saved from episodes 0 to 3 of `tree` without their frames, and 1 was skipped."""
    server.folder = ROOT / "tests/golden"
    for path, options in (
        (server.folder / "saved_2", None),
        (server.hub("saved_2"), server.options),
    ):
        server.log.clear()
        episodes = load(path, stream=True, storage_options=options)
        assert [meta["name"] for meta in episodes.meta] == ["episode_0", "episode_2", "episode_3"]
        expected = [
            {"obs": tree(n)["obs"]["state"], "action": tree(n)["action"]} for n in (0, 2, 3)
        ]
        assert_all_same(episodes, expected)
    assert sum(request.nbytes for request in server.log if request.name.endswith(".h5")) < 10
