import pytest
from helpers import assert_same, load
from samples import write_sample, writers


@pytest.mark.parametrize("name", writers())
def test_every_format(name, server, tmp_path):
    (tmp_path / "repo").mkdir()
    sample = write_sample(name, tmp_path / "repo")
    url = server.hub(f"repo/{name}")
    episodes = load(url, storage_options=server.options, cache="low_dim")
    print(name, server.counts())
    server.close()
    with pytest.warns(match="cannot be reached"):
        again = load(url, storage_options=server.options)
    for found, other, expected in zip(episodes, again, sample.episodes, strict=True):
        assert_same(found, expected, sample.atol)
        assert_same(found, other)
