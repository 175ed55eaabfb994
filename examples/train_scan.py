"""A whole training run as one `lax.scan`: the dataset lives on the devices, and the host idles.

python examples/train_scan.py [DATASET]
"""

import functools
import time

import common
import jax

import jaxtraj


# `source` is an argument: closed over, the dataset would become a constant of the program.
@functools.partial(jax.jit, static_argnames="batch_size")
def train(state, source, norm, keys, batch_size):
    def step(state, key):
        return common.train_step(state, norm(source.sample(key, batch_size)))

    return jax.lax.scan(step, state, keys)


def main():
    args = common.command_line(__doc__, steps=2000).parse_args()

    episodes = jaxtraj.load(args.dataset, keys=["obs", "action"], exclude="<images>")
    norm = jaxtraj.Normalizer.fit(episodes, {"obs": "standard", "action": "standard"})
    source = jaxtraj.WindowSource(episodes, common.OFFSETS)
    policy = common.Policy(common.chunk_of(source))
    state = common.new_state(policy, source.take([0])["obs"], seed=args.seed)

    began = time.perf_counter()
    keys = jax.random.split(jax.random.key(args.seed + 1), args.steps)
    state, losses = train(state, jaxtraj.DeviceSource(source), norm, keys, args.batch_size)
    losses = jax.device_get(losses)
    for step in sorted({1, *range(500, args.steps, 500), args.steps}):
        print(f"step {step}: loss {losses[step - 1]:.4f}")
    print(f"{time.perf_counter() - began:.1f} s on {jax.device_count()} device(s), with compiling")


if __name__ == "__main__":
    main()
