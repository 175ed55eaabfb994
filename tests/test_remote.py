import pytest
from helpers import assert_same, load
from samples import write_sample


@pytest.mark.parametrize("name", ["rlds_dataset", "lerobot_dataset"])
@pytest.mark.parametrize("index", [False, True])
def test_streaming(name, index, server, tmp_path, tmp_path_factory):
    sample = write_sample(name, tmp_path)
    index = tmp_path_factory.mktemp("index") / "index" if index else None
    for _ in range(2):
        episodes = load(server.hub(name), storage_options=server.options, stream=True, index=index)
        print(server.counts())
    for found, expected in zip(episodes, sample.episodes, strict=True):
        assert_same(found, expected, sample.atol)
