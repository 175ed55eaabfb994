"""Uses an installed wheel as a user with no extras would."""

import sys
from pathlib import Path

import jax

import jaxtraj

package = Path(jaxtraj.__file__).parent
assert "site-packages" in package.parts, f"{package} is not an installed copy"
assert (package / "py.typed").exists()

jax.config.update("jax_num_cpu_devices", 2)
source = jaxtraj.WindowSource(jaxtraj.load(sys.argv[1]), {"action": range(4)})
batch = next(iter(jaxtraj.batches(source, 64, device="all")))
assert batch["action"].shape == (64, 4, 4)
assert len(batch["action"].sharding.device_set) == 2
print("The wheel works with its core dependencies alone.")
