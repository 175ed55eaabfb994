"""Data-parallel training with `jax.pmap`. New code is simpler with `jit`; see train_bc.py.

python examples/train_pmap.py [DATASET]
"""

import functools

import common
import jax
from flax import jax_utils

import jaxtraj


@functools.partial(jax.pmap, axis_name="devices")
def train_step(state, batch):
    # Devices hold unequal numbers of real steps, so a mean of their means would be biased.
    def share_of_loss(params):
        total, count = common.chunk_error(state.apply_fn(params, batch["obs"]), batch)
        return total / jax.lax.psum(count, "devices")

    loss, grads = jax.lax.psum(jax.value_and_grad(share_of_loss)(state.params), "devices")
    return state.apply_gradients(grads=grads), loss


def main():
    args = common.command_line(__doc__, steps=1000).parse_args()

    episodes = jaxtraj.load(args.dataset, keys=["obs", "action"], exclude="<images>")
    norm = jaxtraj.Normalizer.fit(episodes, {"obs": "standard", "action": "standard"})
    source = jaxtraj.WindowSource(episodes, common.OFFSETS)
    policy = common.Policy(common.chunk_of(source))
    state = jax_utils.replicate(common.new_state(policy, source.take([0])["obs"], seed=args.seed))

    # Each leaf arrives as (devices, batch size / devices, ...), already where pmap wants it.
    options = {"seed": args.seed, "transform": norm, "device": "pmap"}
    batches = jaxtraj.batches(source, args.batch_size, **options)
    for step, batch in zip(range(1, args.steps + 1), batches):
        state, loss = train_step(state, batch)
        if step % 250 == 0 or step in (1, args.steps):
            print(f"step {step}: loss {jax.device_get(loss)[0]:.4f}")


if __name__ == "__main__":
    main()
