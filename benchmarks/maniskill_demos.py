"""Loading and batching ManiSkill demonstrations, beside `ManiSkillTrajectoryDataset`."""

import math
from collections.abc import Iterator

import jax
from fresh_load import fresh_load
from harness import DATA, Row, rates_in_turn, report, torch_peer
from limits import bare_gather, stock_grain
from tiling import tiled_maniskill

import jaxtraj

STATE = DATA / "recorded/maniskill/pickcube.state.pd_ee_delta_pos.physx_cpu.h5"
RGBD = DATA / "recorded/bench/pickcube.rgbd.pd_ee_delta_pos.physx_cpu.h5"
PEER = "ManiSkill"


def rows() -> Iterator[Row]:
    yield from _compare("1,000 state episodes", "State", STATE, 10, 256, (8, 100, 0.4))
    yield from _compare("200 RGB-D episodes", "RGB-D", RGBD, 10, 64, (12, 5, 0.5))
    yield from _tenfold("state episodes", STATE, 10, 256)
    yield from _tenfold("RGB-D episodes", RGBD, 5, 64)


def _compare(what, kind, source, times, batch_size, targets) -> Iterator[Row]:
    path = tiled_maniskill(source, times)
    ours = fresh_load(path, warm=4000)
    peer = torch_peer("maniskill", path, batch_size)
    episodes = jaxtraj.load(path)
    batches = jaxtraj.batches(jaxtraj.StepSource(episodes), batch_size)
    rate, limit = rates_in_turn([batches, bare_gather(episodes, batch_size)], batch_size)
    work = f"{kind} batches of {batch_size}"
    if peer:
        yield Row(f"Load {what}", PEER, "s", ours["seconds"], peer["seconds"], targets[0])
        yield Row(work, PEER, "samples/s", rate, peer["rate"], targets[1])
    yield Row(work, "bare gather", "samples/s", rate, limit, targets[2])
    yield Row(work, "stock Grain", "samples/s", rate, stock_grain(episodes, batch_size))
    if source == RGBD:
        step_bytes = sum(
            math.prod(s.shape) * s.dtype.itemsize for s in jax.tree.leaves(episodes.spec)
        )
        work, data = f"Peak memory, {what}", step_bytes * episodes.num_steps / 1e6
        yield Row(work, "the data", "MB", ours["megabytes"], data, 0.87)
        if peer:
            yield Row(work, PEER, "MB", ours["megabytes"], peer["megabytes"])


def _tenfold(what, source, times, batch_size) -> Iterator[Row]:
    """Linear growth gives ratios near 1."""
    paths = [tiled_maniskill(source, n) for n in (times, 10 * times)]
    small, large = (fresh_load(path, warm=9000, repeats=3) for path in paths)
    sources = [jaxtraj.StepSource(jaxtraj.load(path)) for path in paths]
    rates = rates_in_turn([jaxtraj.batches(source, batch_size) for source in sources], batch_size)
    count = len(sources[1].episodes)
    what, tenth = f"{count:,} {what}", f"{count // 10:,} episodes"
    yield Row(f"Load {what}", f"10 x {tenth}", "s", large["seconds"], 10 * small["seconds"])
    memory = large["megabytes"], 10 * small["megabytes"]
    yield Row(f"Peak memory, {what}", f"10 x {tenth}", "MB", *memory)
    yield Row(f"Batches from {what}", tenth, "samples/s", rates[1], rates[0])


if __name__ == "__main__":
    report(rows())
