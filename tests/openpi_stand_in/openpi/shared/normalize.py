import json
from types import SimpleNamespace

NormStats = SimpleNamespace


def save(folder, by_key):
    lists = {key: {n: x.tolist() for n, x in vars(own).items()} for key, own in by_key.items()}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "norm_stats.json").write_text(json.dumps({"norm_stats": lists}))
