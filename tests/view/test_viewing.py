"""The table, the player and the films: in a real Jupyter kernel, a real browser and FFmpeg."""

import base64
import io
import shutil
import sys

import av
import numpy as np
import pytest
from helpers import ROOT
from jupyter_client.manager import start_new_kernel
from PIL import Image
from playwright.sync_api import sync_playwright
from samples.lerobot import marked, marks

import jaxtraj
from jaxtraj.__main__ import main

HOSTILE = (
    '</script><script>window.ran = 1</script><img src=x onerror="window.ran = 1"> $a$ &amp; 日本'
)
LENGTH = 30
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def made(length=LENGTH, task=HOSTILE):
    """Frame t of a camera shows t, plus 1,000 for the second, and the action at t is t and -t."""
    steps = np.arange(length)
    obs = {"front": marked(steps), "<b>wrist": marked(steps + 1000)}
    tree = {"obs": obs, "action": np.float32(np.stack([steps, -steps], axis=1))}
    return jaxtraj.from_episodes([tree, tree], meta={"task": ["other", task]})


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    made().save(path := tmp_path_factory.mktemp("viewing") / "data", fps=10)
    return path


def plotted(dataset, path):
    assert main(["plot", str(dataset), "--episode", "1", "-o", str(path)]) == 0
    return path


@pytest.fixture(scope="module")
def browser():
    if (program := shutil.which("chromium") or shutil.which("google-chrome")) is None:
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=QUIET)


@pytest.fixture
def page(browser):
    """It may raise no error, run no text of the dataset and ask for nothing."""
    page, problems = browser.new_page(offline=True), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda r: r.url.startswith(("data:", "file:")) or problems.append(r.url))
    yield page
    assert not problems and page.evaluate("window.ran") is None
    page.close()


def shown(player):
    """The numbers in the frames that a player shows, its readings, and its counter."""
    sources = [image.get_attribute("src") for image in player.locator(".jt-camera img").all()]
    pictures = [Image.open(io.BytesIO(base64.b64decode(s.partition(",")[2]))) for s in sources]
    numbers = sorted(int(marks(np.asarray(picture))) for picture in pictures)
    readings = [float(text) for text in player.locator(".jt-value").all_text_contents()]
    return numbers, readings, player.locator(".jt-step").text_content()


def test_the_page_shows_the_step_of_its_slider_and_plays_to_the_end(saved, page, tmp_path):
    page.goto(plotted(saved, tmp_path / "episode.html").as_uri())
    assert page.locator(".jt-instruction").text_content() == HOSTILE
    assert page.get_by_text("obs/<b>wrist").is_visible()
    page.locator("input").fill("17")
    assert shown(page) == ([17, 1017], [17, -17], "step 17")
    page.locator("select").select_option("8")
    page.get_by_role("button", name="Play").click()
    page.get_by_text("step 29").wait_for()
    assert shown(page) == ([29, 1029], [29, -29], "step 29")


def test_a_long_episode_plays_some_steps_and_says_so(page):
    html = made(2000).show(1)._repr_html_()
    assert len(html) < 8_000_000
    page.set_content(html)
    assert "playing one step in" in page.locator(".jt-head").text_content()
    page.locator("input").fill("100")
    (step, _), readings, counter = shown(page)
    assert step > 100 and (readings, counter) == ([step, -step], f"step {step}")


def test_a_notebook_gets_a_table_and_each_player_once(saved, page, tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    manager, client = start_new_kernel(startup_timeout=120, cwd=str(tmp_path))

    def outputs_of(cell):
        messages = []
        reply = client.execute_interactive(cell, output_hook=messages.append, timeout=120)
        assert reply["content"]["status"] == "ok", reply["content"]
        return [m["content"]["data"]["text/html"] for m in messages if "data" in m["content"]]

    try:
        [table] = outputs_of(f"import jaxtraj; episodes = jaxtraj.load({str(saved)!r}); episodes")
        [one] = outputs_of("episodes.show(1)")
        both = outputs_of("for n in range(2): episodes.show(n)")
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)

    page.set_content(table + one + "".join(both))
    cells = page.locator(".jt-episodes td").all_text_contents()
    assert {"obs/<b>wrist", "(64, 64, 3)", "uint8", str(LENGTH)} <= set(cells)
    assert any(HOSTILE.startswith(cell[:40]) for cell in cells if len(cell) > 40)
    players = page.locator(".jt-player").all()
    players[1].locator("input").fill("5")
    assert [shown(player)[0][0] for player in players] == [0, 5, 0]


def test_the_table_reads_no_leaf(saved, before_reads):
    episodes = jaxtraj.load(saved, cache="low_dim")
    reads = []
    before_reads(lambda array, rows: reads.append(rows))
    assert "obs/front" in episodes._repr_html_()
    assert not reads


def test_show_takes_a_name_and_refuses_what_is_not_there():
    episodes = jaxtraj.load(ROOT / "examples" / "data" / "pickcube.h5", limit=4)
    assert episodes.show("traj_3")._repr_html_() == episodes.show(-1)._repr_html_()
    for absent in (4, "traj_9"):
        with pytest.raises((IndexError, ValueError), match=str(absent)):
            episodes.show(absent)


def test_a_player_without_cameras_needs_no_extra(monkeypatch):
    for module in ("PIL", "PIL.Image", "matplotlib", "av"):
        monkeypatch.setitem(sys.modules, module, None)
    assert "<svg" in made().select("action").show(0)._repr_html_()


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".mp4", ".gif"])
def test_a_film_has_each_frame_in_turn_at_the_robots_pace(suffix, tmp_path):
    levels = np.arange(40, 220, 15, dtype=np.uint8)
    frames = np.zeros((len(levels), 64, 64, 3), np.uint8)
    frames[..., 0], frames[..., 2] = 255, levels[:, None, None]
    tree = {"obs": {"image": frames}, "action": np.zeros((len(levels), 2))}
    jaxtraj.from_episodes([tree] * 2, meta={"task": ["$\\frac{a$ <b>"] * 2}).save(
        tmp_path / "data", fps=10
    )
    with av.open(str(plotted(tmp_path / "data", tmp_path / f"film{suffix}"))) as film:
        decoded = [(frame.time, frame.to_ndarray(format="rgb24")) for frame in film.decode(video=0)]
    np.testing.assert_allclose(
        [time for time, _ in decoded], np.arange(len(levels)) / 10, atol=0.011
    )
    blues = [np.median(p[(p[..., 0] > 230) & (p[..., 1] < 30)][:, 2]) for _, p in decoded]
    # A GIF's one palette comes from a few of its frames.
    np.testing.assert_allclose(blues, levels, atol=5 if suffix == ".mp4" else 31)


def test_a_film_needs_an_episode(saved, tmp_path, capsys):
    assert main(["plot", str(saved), "-o", str(tmp_path / "a.mp4")]) == 2
    assert "--episode 0" in capsys.readouterr().err
