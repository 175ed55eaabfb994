"""A small CNN predicts the next actions from the last two camera frames and robot states.

python examples/train_chunked_vision.py [DATASET] [--camera PATH] [--state PATH ...] [--out FOLDER]
"""

import tempfile
from pathlib import Path

import common
import flax.linen as nn
import jax.numpy as jnp
import optax

import jaxtraj

OFFSETS = {"obs": range(-1, 1), "action": range(8)}


class VisionPolicy(nn.Module):
    chunk: tuple[int, int]

    @nn.compact
    def __call__(self, obs):
        # Pixels become floats only here: uint8 is a quarter of the bytes to gather and transfer.
        x = jnp.concatenate(jnp.unstack(obs["rgb"], axis=1), axis=-1) / 127.5 - 1
        for features, size, stride in [(16, 4, 4), (32, 3, 2), (32, 3, 2)]:
            x = nn.relu(nn.Conv(features, (size, size), stride)(x))
        seen = nn.LayerNorm()(nn.Dense(32)(x.reshape(len(x), -1)))
        return common.Policy(self.chunk, width=256)([seen, obs["state"]])


def main():
    demos = common.DATA / "pickcube_rgb.h5"
    parser = common.command_line(__doc__, steps=600, batch_size=32, dataset=demos)
    parser.add_argument("--camera", default="obs/sensor_data/base_camera/rgb")
    parser.add_argument("--state", nargs="+", default=["obs/agent", "obs/extra"])
    parser.add_argument("--out", type=Path, help="by default, a new temporary folder")
    args = parser.parse_args()

    episodes = jaxtraj.load(args.dataset, keys=[args.camera, *args.state, "action"])
    spec = episodes.select(args.state).spec
    episodes = episodes.derive("joined", lambda e, meta: jaxtraj.flatten(e, spec), keys=args.state)
    episodes = episodes.select({"obs/rgb": args.camera, "obs/state": "joined", "action": "action"})
    print(episodes)
    train, held_out = episodes.split(0.15, seed=0)
    norm = jaxtraj.Normalizer.fit(train, {"obs/state": "standard", "action": "minmax"})
    source = jaxtraj.WindowSource(train, OFFSETS)
    batches = jaxtraj.batches(source, args.batch_size, seed=args.seed, transform=norm, device="all")

    policy = VisionPolicy(common.chunk_of(source))
    rate = optax.cosine_decay_schedule(2e-3, args.steps)
    state = common.new_state(policy, source.take([0])["obs"], rate, args.seed)
    state = common.train(state, batches, args.steps)
    common.report_held_out(state, jaxtraj.WindowSource(held_out, OFFSETS), norm, args.batch_size)

    out = args.out or Path(tempfile.mkdtemp(prefix="jaxtraj-vision-"))
    window = {"paths": episodes.select("obs").paths, "offsets": OFFSETS}
    common.save(out, state.params, norm, window=window)


if __name__ == "__main__":
    main()
