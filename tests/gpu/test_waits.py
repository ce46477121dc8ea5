"""How often the host waits for a GPU in a step."""

import json
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("nccl", [False, True])
def test_a_step_waits_once_on_one_gpu_and_twice_on_several(python, nccl):
    said = python(Path(__file__).with_name("wait_programs.py"), nccl=nccl)
    found = json.loads(said.partition("Found: ")[2].splitlines()[0])
    usual = 2 if nccl else 1
    expected = dict.fromkeys(("default", "frozen", "buffers", "LoRA and causal-lm"), usual)
    # An exact step's fingerprint covers the updated weights. Its norm, for clipping, is that of the mean gradient,
    # so it needs the count, which `causal-lm` leaves on the GPU.
    expected |= {"exact": 2, "exact with clipping": usual + 1, "exact with causal-lm": 3}
    assert found == expected
