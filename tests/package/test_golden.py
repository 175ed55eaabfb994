"""What releases promise: a seed's order and split, and saved iterator states.

These values never change. If a test here fails, the code is wrong, not the value.
"""

import hashlib

import numpy as np
import pytest

import jaxtraj


def episodes():
    lengths = [3 + number % 5 for number in range(12)]
    meta = {"task": list("aabbbcccccca"), "scene": [number // 2 for number in range(12)]}
    steps = np.arange(sum(lengths), dtype=np.int32)
    return jaxtraj.from_steps({"obs": {"x": steps}, "action": steps}, lengths, meta=meta)


def source():
    return jaxtraj.WindowSource(episodes(), {"action": range(2)}, pad="zero")


def summary(indices):
    return indices[:5].tolist(), hashlib.sha256(indices.astype("<i8")).hexdigest()[:8]


@pytest.mark.parametrize(
    ("size", "seed", "start", "expected"),
    [
        (2, 0, 0, ([0, 1, 1, 0, 1], "85bc6235")),
        (10, 0, 0, ([3, 8, 1, 2, 9], "ce24c2e6")),
        (255, 1, 0, ([175, 114, 45, 79, 85], "5b04215a")),
        (256, 1, 0, ([151, 166, 44, 22, 86], "8280f394")),
        (7720, 0, 0, ([3225, 2698, 2347, 6781, 6308], "94ea7d1b")),
        (
            65537,
            9223372036854775808,
            1099511627776,
            ([35481, 1056, 41590, 8154, 44144], "73a6625c"),
        ),
        (
            1000000000000,
            3,
            5,
            ([237217044607, 377657797601, 579626649268, 52419725309, 639061864456], "bc200877"),
        ),
    ],
)
def test_shuffled_order(size, seed, start, expected):
    assert (
        summary(jaxtraj.Sampler(range(size), seed=seed).indices(start, start + 70_000)) == expected
    )


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, ([45, 15, 50, 0, 51], "7d007322")),
        ({"seed": 1, "weights": {"a": 1, "b": 0.3, "c": 2}}, ([3, 41, 52, 53, 43], "f6430a56")),
        ({"shuffle": False}, ([31, 2, 24, 32, 3], "1ec965f0")),
    ],
)
def test_mixed_order(options, expected):
    sampler = jaxtraj.Sampler(source(), balance="task", **options)
    assert summary(sampler.indices(50_000, 120_000)) == expected


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 6, 8, 9]),
        ({"seed": 1}, [1, 4, 8, 10]),
        ({"by": "scene"}, [2, 3, 8, 9]),
        ({"stratify": "task"}, [0, 4, 8, 9]),
    ],
)
def test_split(options, expected):
    assert [meta["id"] for meta in episodes().split(0.3, **options)[1].meta] == expected


@pytest.mark.parametrize(
    ("options", "state", "expected"),
    [
        (
            {},
            {
                "version": 1,
                "next_batch": 9,
                "every": 1,
                "batch_size": 4,
                "source": "3831a1accbba08844165263452402dff",
                "order": "7d9e06041fb41e8bb6e4a4c0d5063eab",
            },
            [48, 35, 52, 5, 199],
        ),
        (
            {"balance": "task", "seed": 7},
            {
                "version": 1,
                "next_batch": 9,
                "every": 1,
                "batch_size": 4,
                "source": "3831a1accbba08844165263452402dff",
                "order": "847303305783899b81e2c967a6a05afc",
            },
            [41, 13, 6, 54, 84],
        ),
    ],
)
def test_a_state_of_version_1_resumes_with_the_same_batch_and_random_bits(options, state, expected):
    def with_noise(batch, rng):
        return [*batch["obs"]["x"].tolist(), rng.bit_generator.random_raw() % 1000]

    iterator = iter(jaxtraj.batches(source(), 4, transform=with_noise, **options))
    iterator.set_state(state)
    assert next(iterator) == expected


def test_the_reprs_that_grains_data_loader_saves():
    assert repr(jaxtraj.StepSource(episodes())) == (
        "StepSource(records=57, episodes=12, fingerprint='c4fa9cd1e37ce028c8569e50b424a6be')"
    )
    assert repr(jaxtraj.EpisodeSource(episodes())) == (
        "EpisodeSource(records=12, episodes=12, fingerprint='a502cec1371498b71620943a376ed83e')"
    )
    assert repr(jaxtraj.Sampler(source(), balance="task", num_epochs=2)) == (
        "Sampler(records=57, seed=0, shuffle=True, "
        "num_epochs=2, balance='task', "
        "mixture='e1625e058feb0fb552d04d2c0a2793fb')"
    )


def test_a_state_of_version_2_is_written_and_resumes():
    state = {
        "version": 2,
        "next_batch": 9,
        "every": 1,
        "batch_size": 4,
        "source": "3831a1accbba08844165263452402dff-40d8ccd16a47cea3ef16fdf692aa6c87",
        "order": "7d9e06041fb41e8bb6e4a4c0d5063eab",
    }
    assert iter(jaxtraj.batches(source(), 4, start=9)).get_state() == state
    iterator = iter(jaxtraj.batches(source(), 4))
    iterator.set_state(state)
    assert next(iterator)["obs"]["x"].tolist() == [48, 35, 52, 5]


def test_the_values_that_a_state_of_version_2_pins():
    steps = np.arange(3000)
    tree = {
        "float": np.where(steps % 7, steps / 8, np.nan).astype(np.float32),
        "complex": steps * (1 + 2j),
        "flag": steps % 3 == 0,
        "text": np.char.add("é", steps.astype(str)),
        "pose": steps.repeat(16).reshape(-1, 4, 4).astype(np.int16),
        "frame": np.ones((3000, 2, 2, 3), np.uint8),
    }
    source = jaxtraj.StepSource(jaxtraj.from_steps(tree, [4, 6] * 300))
    pinned = iter(jaxtraj.batches(source, 4)).get_state()["source"]
    assert pinned.endswith("-95f0ede0e780c86f40fbc2d3f768ccb8")


def test_a_state_of_version_3_is_written_and_resumes():
    state = {
        "version": 3,
        "next_batch": 10,
        "every": 3,
        "batch_size": 4,
        "source": "3831a1accbba08844165263452402dff-40d8ccd16a47cea3ef16fdf692aa6c87",
        "order": "7d9e06041fb41e8bb6e4a4c0d5063eab+1",
    }
    saver, resumed = jaxtraj.batches(source(), 4, start=9), jaxtraj.batches(source(), 4)
    saver.set_slice(slice(1, None, 3))
    resumed.set_slice(slice(0, None, 3))
    assert iter(saver).get_state() == state
    iterator = iter(resumed)
    iterator.set_state(state)
    assert next(iterator)["obs"]["x"].tolist() == [48, 35, 52, 5]
