import json
import os
import subprocess
import sys
import tomllib
from xml.etree import ElementTree

import filelock
import numpy as np
import pytest
from builders import videos
from builders.damage import damage_a_frame
from helpers import ROOT
from PIL import Image
from samples import lerobot, maniskill, robomimic, write_sample, writers

import jaxtraj
from jaxtraj.__main__ import main

EXAMPLE = ROOT / "examples" / "data" / "pickcube.h5"
HOSTILE = "\x1b[31m $\\frac{a$ <b>&amp; 日本"


@pytest.fixture
def run(capsys):
    """Runs a command, requires its exit code, and returns what it printed."""

    def run(*arguments, code=0):
        returned = main(list(map(str, arguments)))
        printed = capsys.readouterr()
        assert returned == code, printed.err
        assert "Traceback" not in printed.err
        return printed

    return run


@pytest.fixture
def demo(tmp_path):
    return write_sample("maniskill.h5", tmp_path).path


def strict_json(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def svg_texts(path):
    return [node.text for node in ElementTree.parse(path).iter() if node.tag.endswith("}text")]


@pytest.mark.slow
def test_python_m_runs_it_even_on_an_ascii_terminal(tmp_path):
    episode = maniskill.stored_episode(np.random.default_rng(0), 5, images=False)
    path = maniskill.write_file(tmp_path / "a.h5", [episode | {"obs/é": np.full(6, np.nan)}])
    command = [sys.executable, "-m", "jaxtraj", "check", path]
    environment = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)
    assert (done.returncode, done.stderr) == (1, "")
    assert "non_finite in obs/\\xe9" in done.stdout


def test_the_script_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    assert project["scripts"] == {"jaxtraj": f"{main.__module__}:{main.__name__}"}


@pytest.mark.parametrize(
    "command", ["", "info", "check", "plot", "cache", "cache list", "cache build", "cache clear"]
)
def test_help_has_examples(run, command):
    assert f"examples:\n  jaxtraj {command}" in run(*command.split(), "--help").out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("", "required"),
        ("cache", "required"),
        ("info", "PATH"),
        ("info absent.h5", "No such file"),
        ("info DEMO --keys acton", "Did you mean 'action'"),
        ("info DEMO --by sede", "Did you mean 'seed'"),
        ("info DEMO --split train", "no split 'train'"),
        ("info DEMO --limit 0", "at least 1"),
        ("info DEMO --format hdf", "must be one of"),
        ("info DEMO --max-memory lots", "such as '8GB'"),
        ("info DEMO --where seed=1", "no episode"),
        ("info DEMO --where seed", "KEY=VALUE"),
        ("info DEMO --options bgr=true", "no option 'bgr'"),
        ("info DEMO --dtypes action=real", "not a dtype"),
        ("info DEMO --dtypes action=U3", "numeric"),
        ("info DEMO --resize obs/camera/rgb=big", "not a size"),
        ("info DEMO --resize obs/camera/rgb=0x4", "at least 1"),
        ("info DEMO --resize action=4x4", "action"),
        ("check DEMO --ignore nans", "non_finite"),
        ("plot DEMO", "--output"),
        ("plot DEMO -o DEMO", "must end in"),
        ("plot DEMO -o absent/a.png", "does not exist"),
        ("plot DEMO -o a.png --episode 11", "from 0 to 10"),
        ("plot DEMO DEMO -o a.png --episode traj_1", "Several files"),
    ],
)
def test_a_mistake_gets_a_message_and_code_2(run, demo, monkeypatch, arguments, words):
    monkeypatch.chdir(demo.parent)
    printed = run(*arguments.replace("DEMO", demo.name).split(), code=2)
    assert words in printed.err and not printed.out


@pytest.mark.parametrize("command", ["info", "check", "cache build"])
def test_an_unreadable_file_gets_code_3(run, tmp_path, command):
    (tmp_path / "empty.h5").touch()
    assert "empty" in run(*command.split(), tmp_path / "empty.h5", code=3).err.split(".h5")[-1]


def test_info_gives_the_facts_of_the_file(run, demo):
    info = strict_json(run("info", demo, "--json", "--by", "success").out)
    lengths = maniskill.LENGTHS
    assert (info["format"], info["env_id"]) == ("maniskill", "PickCube-v1")
    assert (info["episodes"], info["steps"], info["cache"]) == (11, sum(lengths), "all")
    assert info["lengths"] == {"min": 2, "median": 7, "max": 12}
    assert (info["successes"], info["failures"], info["success_rate"]) == (7, 4, 7 / 11)
    frames = {"shape": [40, 36, 3], "dtype": "uint8", "bytes": sum(lengths) * 40 * 36 * 3}
    assert info["leaves"]["obs/camera/rgb"] == frames | {"codings": []}
    groups = [(group["value"], group["steps"], group["success_rate"]) for group in info["groups"]]
    assert groups == [(False, sum(lengths[::3]), 0), (True, sum(lengths) - sum(lengths[::3]), 1)]

    lines = [" ".join(line.split()) for line in run("info", demo).out.splitlines()]
    assert "success 7 of 11 (63.6%)" in lines
    assert "obs/camera/rgb (40, 36, 3) uint8 332.6 kB" in lines


def test_info_shows_splits_and_tasks(run, tmp_path):
    path = write_sample("robomimic.hdf5", tmp_path).path
    info = strict_json(run("info", path, "--json").out)
    assert (info["splits"], info["success_rate"]) == ({"train": 4, "valid": 2}, None)
    assert [(g["value"], g["episodes"]) for g in info["groups"]] == [
        ("stack it", 3),
        ("lift the cube", 3),
    ]
    assert run("info", path, "--by", "splits").out.split()[-5:] == [
        "2",
        "6",
        "3",
        "unknown",
        "valid",
    ]
    for where, count in (("scene=1", 2), ("task=stack it", 3), ("splits=train", 4)):
        assert strict_json(run("info", path, "--json", "--where", where).out)["episodes"] == count


def test_info_reads_no_images(run, demo):
    before = run("info", demo).out
    damage_a_frame(demo, "traj_0/obs/camera/rgb")
    assert run("info", demo).out == before
    assert "unreadable in obs/camera/rgb" in run("check", demo, code=1).out


def test_json_is_strict_whatever_the_metadata(run, tmp_path):
    rng = np.random.default_rng(0)
    demos = {n: robomimic.stored_demo(rng, 5, images=False) for n in range(3)}
    attributes = {0: {"score": np.nan}, 1: {"score": np.array([np.inf, 2])}, 2: {"score": 1j}}
    path = robomimic.write_file(tmp_path / "a.hdf5", demos, attributes=attributes)
    groups = strict_json(run("info", path, "--json", "--by", "score").out)["groups"]
    assert [group["value"] for group in groups[:2]] == [None, [None, 2]]


def test_warnings_are_one_line_on_stderr(run, tmp_path):
    path = maniskill.write_file(tmp_path / "raw.h5", [{"actions": np.ones((4, 2))}])
    printed = run("info", path, "--json")
    assert printed.err.startswith("jaxtraj: warning: ") and "raw recording" in printed.err
    assert strict_json(printed.out)["steps"] == 4


def test_check_fails_on_warnings_only_if_strict(run):
    assert run("check", EXAMPLE).out.endswith("(7,720 steps): 0 errors, 1 warning.\n")
    run("check", EXAMPLE, "--limit", 5, "--strict", code=1)
    run("check", EXAMPLE, "--limit", 5, "--strict", "--ignore", "no_failures")


def test_check_says_what_it_could_not_check(run):
    printed = run("check", EXAMPLE, "--limit", 1, "--keys", "obs", "--strict", code=1).out
    assert "unchecked in action" in printed and printed.endswith("Some checks could not run.\n")
    report = strict_json(run("check", EXAMPLE, "--limit", 1, "--keys", "obs", "--json").out)
    assert [(f["kind"], f["path"]) for f in report["findings"]] == [("unchecked", "action")]


def test_check_reports_what_the_reader_noticed(run, tmp_path):
    folder = write_sample("lerobot_v21", tmp_path).path
    for video in folder.glob("videos/*/*wrist/*"):
        video.unlink()
    printed = run("check", folder, "--json")
    [found] = [f for f in strict_json(printed.out)["findings"] if f["kind"] == "absent_key"]
    assert found["path"] == "obs/images/wrist" and not printed.err


def test_check_reports_surplus_frames_until_their_side_is_given(run, tmp_path):
    folder = write_sample("lerobot_v21", tmp_path).path
    video = min(folder.rglob("episode_000001.mp4"))
    lerobot.write_video(video, lerobot.marked(range(lerobot.LENGTHS[1] + 2)))
    assert "episode_000001" in run("check", folder, code=1).out
    run("check", folder, "--options", "surplus_frames=end")


def test_check_goes_on_past_what_cannot_be_loaded(run, tmp_path):
    rng = np.random.default_rng(0)
    episodes = [maniskill.stored_episode(rng, 8) for _ in range(5)]
    episodes[1]["rewards"] = episodes[1]["rewards"][:3]
    episodes[4]["actions"][2] = np.inf
    path = maniskill.write_file(tmp_path / "a.h5", episodes)
    damage_a_frame(path, "traj_2/obs/camera/rgb")
    (tmp_path / "b.h5").touch()
    report = strict_json(run("check", tmp_path, "--json", code=1).out)
    errors = [found for found in report["findings"] if found["severity"] == "error"]
    assert [(e["kind"], os.path.basename(e["file"]), e["episode"]) for e in errors] == [
        ("unreadable", "b.h5", None),
        ("unreadable", "a.h5", "traj_1"),
        ("unreadable", "a.h5", "traj_2"),
        ("non_finite", "a.h5", "traj_4"),
    ]
    assert (report["episodes"], report["errors"]) == (4, 4)
    assert "  traj_4: NaN" in run("check", tmp_path, code=1).out


def test_a_later_load_finds_what_cache_build_made(run, demo, cache_folder):
    options = "--keys obs/camera action --exclude obs/camera/depth --success-only --limit 5"
    options += " --where env_id=PickCube-v1 --resize obs/camera/rgb=48x64,pad,nearest"
    options = [*options.split(), "--dtypes", "obs/camera/rgb=int16"]
    arguments = {
        "keys": ["obs/camera/rgb", "action"],
        "success_only": True,
        "limit": 5,
        "resize": {"obs/camera/rgb": (48, 64, "pad", "nearest")},
        "dtypes": {"obs/camera/rgb": np.int16},
    }

    def automatic():
        return strict_json(run("info", demo, "--json", "--max-memory", "50kB", *options).out)[
            "cache"
        ]

    assert automatic() == "low_dim"
    assert "obs/camera/rgb" in run("cache", "build", demo, *options).out
    assert automatic() == jaxtraj.load(demo, max_memory="50kB", **arguments).cache == "disk"
    [entry] = strict_json(run("cache", "list", "--json").out)["entries"]
    assert (entry["dataset"], entry["key"]) == (str(demo), "obs/camera/rgb")
    assert entry["bytes"] == sum(f.stat().st_size for f in cache_folder.glob("*/*"))
    assert f"obs/camera/rgb  {demo}" in run("cache", "list").out


def test_cache_build_says_when_there_is_nothing_to_do(run):
    assert "Nothing to cache" in run("cache", "build", EXAMPLE, "--limit", 2).out
    assert run("cache", "list").out.startswith("0 entries")


def test_cache_clear_removes_only_our_entries(run, demo, tmp_path, cache_folder):
    other = write_sample("libero.hdf5", tmp_path).path
    run("cache", "build", demo)
    run("cache", "build", other)
    lookalike = cache_folder / f"jaxtraj-{'0' * 32}"
    foreign = [cache_folder / "a.txt", cache_folder / "jaxtraj-notes" / "data.bin", lookalike / "a"]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")

    assert "Removed 0 entries" in run("cache", "clear", str(demo)[:-1]).out
    assert "Removed 1 entry" in run("cache", "clear", other).out
    entries = strict_json(run("cache", "list", "--json").out)["entries"]
    assert [entry["dataset"] for entry in entries] == [str(demo)] * 2
    with filelock.FileLock(entries[0]["folder"] + ".lock"):
        printed = run("cache", "clear", code=3)
    assert "Removed 1 entry" in printed.out and "is writing" in printed.err
    assert "Removed 1 entry" in run("cache", "clear").out
    left = [path for path in cache_folder.rglob("*") if path.is_file() and path.suffix != ".lock"]
    assert sorted(left) == sorted(foreign)


@pytest.mark.parametrize("name", writers())
def test_info_and_check_take_every_format(run, tmp_path, name):
    sample = write_sample(name, tmp_path)
    info = strict_json(run("info", sample.path, "--json").out)
    assert (info["format"], info["episodes"]) == (sample.format, len(sample.episodes))
    assert sorted(info["leaves"]) == sorted(sample.episodes[0])
    assert "0 errors" in run("check", sample.path).out


@pytest.mark.slow
def test_the_overview_names_what_it_draws(run, demo, tmp_path):
    run("plot", demo, "-o", tmp_path / "a.svg")
    expected = {"success (7)", "failure (4)", "action[3]", "obs/camera/rgb", "obs/camera/depth"}
    assert expected <= set(svg_texts(tmp_path / "a.svg"))
    assert (tmp_path / "a.svg").read_text("utf-8").count("<image") == 16


@pytest.mark.slow
def test_the_filmstrip_shows_the_chosen_episode_in_order(run, tmp_path):
    def episode(number):
        frames = np.full((16, 16, 16, 3), (50 + 100 * number, 0, 7), np.uint8)
        frames[..., 1] = 10 * np.arange(16)[:, None, None]
        return {"obs/rgb": frames, "actions": np.ones((15, 2)), "rewards": np.zeros(15)}

    path = maniskill.write_file(tmp_path / "a.h5", {4: episode(0), 9: episode(1)})
    for wanted in (1, "traj_9"):
        run("plot", path, "--episode", wanted, "-o", tmp_path / "a.png")
        pixels = np.asarray(Image.open(tmp_path / "a.png"))
        in_strip = (pixels[..., 0] == 150) & (pixels[..., 2] == 7)
        row = in_strip.sum(axis=1).argmax()
        assert list(dict.fromkeys(pixels[row, in_strip[row], 1])) == list(range(0, 150, 20))
    assert sorted(os.listdir(tmp_path)) == ["a.h5", "a.png"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("length", "options", "note"),
    [(1, ["--episode", 0], "4 more dimensions"), (9, [], "32 of 36 dimensions")],
)
def test_odd_values_can_be_drawn(run, tmp_path, length, options, note):
    rows = length + 1
    action = np.tile([np.nan, np.inf, 1e300, 0, 1e12, 1e-30, *range(30)], (length, 1))
    episode = {
        "actions": action,
        "rewards": np.full(length, np.nan),
        "obs/float_image": np.full((rows, 8, 8, 3), np.nan, np.float32),
        "obs/range": np.zeros((rows, 8, 64, 1), np.uint16),
        "obs/segmentation": np.ones((rows, 8, 8, 1), np.int16),
    }
    path = maniskill.write_file(tmp_path / "a.h5", [episode])
    assert not run("plot", path, *options, "-o", tmp_path / "a.svg").err
    assert note in str(svg_texts(tmp_path / "a.svg"))
    assert "obs/segmentation" in svg_texts(tmp_path / "a.svg")


def test_text_from_a_dataset_stays_text(run, tmp_path):
    demo = {"actions": np.ones((4, 1)), f"obs/{HOSTILE}": np.zeros((4, 8, 8, 3), np.uint8)}
    path = robomimic.write_file(
        tmp_path / "a.hdf5",
        {0: demo},
        masks={HOSTILE: [0]},
        attributes={0: {"lang": HOSTILE}},
        data_attributes={"env_args": json.dumps({"env_name": HOSTILE})},
    )
    shown = HOSTILE.replace("\x1b", "\\x1b")
    for printed in (run("info", path, "--by", "task"), run("check", path)):
        assert "\x1b" not in printed.out + printed.err and shown in printed.out
    assert "\x1b" not in run("info", path, "--keys", "x", code=2).err
    assert strict_json(run("info", path, "--json").out)["tasks"] == [HOSTILE]
    assert not run("plot", path, "--episode", 0, "-o", tmp_path / "a.svg").err
    assert {f"{shown}: demo_0", f"obs/{shown}"} <= set(svg_texts(tmp_path / "a.svg"))


def test_plot_without_its_extra_says_how_to_install_it(run, demo, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.style", None)
    assert "jaxtraj[plot]" in run("plot", demo, "-o", tmp_path / "a.png", code=2).err


def test_a_picture_that_cannot_be_written_leaves_nothing(run, tmp_path):
    (tmp_path / "a.png").mkdir()
    arguments = EXAMPLE, "--limit", 1, "--episode", 0, "-o", tmp_path / "a.png"
    assert "Cannot write" in run("plot", *arguments, code=3).err
    assert os.listdir(tmp_path) == ["a.png"]


def test_a_signed_address_is_neither_drawn_nor_printed(run, server, tmp_path):
    np.savez(demo := tmp_path / "demo.npz", obs=np.ones((5, 2)), action=np.ones((5, 2)))
    url = f"{server.url(demo.name)}?signature=hunter2"
    for name, episode in ("a.svg", []), ("a.html", ["--episode", 0]):
        run("plot", url, *episode, "-o", tmp_path / name)
        drawn = (tmp_path / name).read_text()
        assert demo.name in drawn and "hunter2" not in drawn
    printed = run("index", demo, "-o", f"memory://me:hunter2@lab/{tmp_path.name}.index")
    assert "Indexed" in printed.out and "hunter2" not in printed.out


def test_index_writes_what_load_then_uses(run, tmp_path):
    path, index = write_sample("lerobot_v21", tmp_path).path, tmp_path / "kept.index"
    assert "Indexed" in run("index", path, "--keys", "action", "obs", "--stream", "-o", index).out
    written = index.stat().st_ino
    episodes = jaxtraj.load(path, keys=["action", "obs"], stream=True, index=index)
    assert index.stat().st_ino == written and len(episodes) == len(jaxtraj.load(path))


@pytest.mark.parametrize(
    ("coding", "codec", "interval"),
    [("h264, B pyramid", "h264", 40), ("av1", "av1", 2), ("hevc, open groups", "hevc", 12)],
)
def test_info_shows_a_videos_codec_and_key_frames(run, tmp_path, coding, codec, interval):
    videos.dataset(tmp_path, **videos.CODINGS[coding])
    leaves = strict_json(run("info", tmp_path, "--json").out)["leaves"]
    found = {path: leaf["codings"] for path, leaf in leaves.items() if leaf["codings"]}
    assert found == {"obs/images/front": [{"codec": codec, "key_frame_interval": interval}]}
    assert f"  {codec}, key frame every {interval}\n" in run("info", tmp_path).out


def test_info_shows_the_kind_of_image_files(run, tmp_path):
    episodes = lerobot.stored_episodes(np.random.default_rng(0), [3], ["front"])
    assert "  png\n" in run("info", lerobot.write_dataset(tmp_path, episodes, frames="image")).out


def test_info_trusts_the_list_of_many_episodes_and_says_so(run, tmp_path, monkeypatch, limits):
    from jaxtraj._formats.lerobot import reader

    path = write_sample("lerobot_v21", tmp_path).path
    thorough = run("info", path, "--json")
    limits(lerobot_always_opened=1)
    monkeypatch.setitem(reader._TABLES_AT_A_TIME, False, 2)
    info = json.loads((path / "meta/info.json").read_text())
    del info["features"]["next.success"]
    (path / "meta/info.json").write_text(json.dumps(info))
    max(path.glob("data/*/*.parquet")).write_bytes(b"never opened")
    quick = run("info", path, "--json")
    assert "only the first episodes' files were opened" in quick.err
    for key in ("episodes", "steps", "lengths", "tasks", "splits"):
        assert strict_json(quick.out)[key] == strict_json(thorough.out)[key]
