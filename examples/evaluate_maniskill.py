"""Rolls out a policy of train_bc.py in ManiSkill, in scenes that no demonstration shows.

python examples/train_bc.py --out FOLDER && python examples/evaluate_maniskill.py FOLDER

It needs the simulator, which brings PyTorch; docs/rollout.md says how to install it.
"""

import argparse
import functools
import itertools
import json
from pathlib import Path

import common
import flax.serialization
import jax
from actor import Actor

import jaxtraj


def load_actor(folder):
    """`Actor`, with everything but `execute` filled in from what train_bc.py saved."""
    model = common.Policy(**json.loads((folder / "model.json").read_text()))
    params = flax.serialization.msgpack_restore((folder / "params.msgpack").read_bytes())
    policy = jax.jit(lambda batch: model.apply(params, batch["obs"]))
    norm = jaxtraj.Normalizer.load(folder / "normalizer.json")
    return functools.partial(
        Actor, policy, norm, **json.loads((folder / "window.json").read_text())
    )


def make_env(recorded, max_steps):
    """The demonstrations' task and controller, on the CPU, with unbatched NumPy observations."""
    import gymnasium
    from mani_skill.utils.wrappers import CPUGymWrapper  # The import also registers the tasks.

    options = recorded["env_kwargs"] | {"num_envs": 1, "sim_backend": "physx_cpu"}
    options["render_mode"] = None
    options["render_backend"] = "none" if options["obs_mode"].startswith("state") else "cpu"
    # The task's own limit may be shorter than its demonstrations: 50 against 77 for PickCube.
    return CPUGymWrapper(gymnasium.make(recorded["env_id"], max_episode_steps=max_steps, **options))


def steps_to_success(env, actor, seed, max_steps):
    """`None` for a failure."""
    obs, _ = env.reset(seed=seed)
    for step in range(1, max_steps + 1):
        obs, _, terminated, _, info = env.step(actor(obs))
        if terminated:
            return step if info["success"] else None
    return None


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="the --out of train_bc.py")
    parser.add_argument("--episodes", type=int, default=50)
    parser.add_argument("--first-seed", type=int, default=1_000_000)
    parser.add_argument("--max-steps", type=int, default=150)
    parser.add_argument("--execute", type=int, default=16, help="actions to use of each chunk")
    args = parser.parse_args()

    if not (args.folder / "recording.json").exists():
        parser.error(f"{args.folder} holds no policy of train_bc.py; give its --out")
    recording = json.loads((args.folder / "recording.json").read_text())
    if not recording["env"]:
        parser.error("this policy's demonstrations name no ManiSkill task")
    unseen = (seed for seed in itertools.count(args.first_seed) if seed not in recording["seeds"])
    new_actor, successes = load_actor(args.folder), 0
    with make_env(recording["env"], args.max_steps) as env:
        for seed in itertools.islice(unseen, args.episodes):
            steps = steps_to_success(env, new_actor(execute=args.execute), seed, args.max_steps)
            print(f"seed {seed}: " + (f"success after {steps} steps" if steps else "failure"))
            successes += steps is not None
    print(f"{successes} of {args.episodes} episodes succeeded within {args.max_steps} steps")


if __name__ == "__main__":
    main()
