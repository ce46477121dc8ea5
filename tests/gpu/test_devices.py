"""Finding and selecting a GPU, and the settings of cuDNN."""

import json
import textwrap

import pytest

from lab.processes import summary

pytestmark = pytest.mark.gpu


@pytest.fixture
def stand_in(gpu_environment):
    if "STAND_IN_GPUS" not in gpu_environment:
        pytest.skip("needs the stand-in")


SELECT = """
    import os, torch, vbtrain
    from tests.support import oracle
    rank = int(os.environ["RANK"])
    for device, expected in (("cuda", rank), (f"cuda:{rank + 2}", rank + 2), ("cuda", rank + 2)):
        model = oracle.network()
        with vbtrain.Engine(model, oracle.sgd(model), [8], model_shards=2, device=device, exact=True) as engine:
            oracle.train(engine, model, oracle.dataset())
            assert {each.to_local().device.index for each in model.parameters()} == {expected}
            assert engine.state.device.generator is torch.cuda.default_generators[expected]
    model = oracle.network().to(f"cuda:{rank}")
    with vbtrain.Engine(model, oracle.sgd(model), [8], model_shards=2, device="cuda"):
        assert torch.cuda.current_device() == rank
"""


def test_the_shards_and_the_generator_are_those_of_the_engines_device(stand_in, python):
    python("-c", textwrap.dedent(SELECT), nccl=True, env={"STAND_IN_GPUS": "4"})


WATCH = """
    import json, os, torch
    if "OWN_SETTING" in os.environ:
        torch.backends.cudnn.benchmark = os.environ["OWN_SETTING"] == "True"
    def loss(model, batch):
        with open("passes.jsonl", "a") as file:
            print(json.dumps([batch[0].is_cuda, torch.backends.cudnn.benchmark]), file=file)
        if os.environ.get("OWN_SETTING") == "True":
            torch.backends.cudnn.benchmark = True
        return torch.nn.functional.cross_entropy(model(batch[0]), batch[1], reduction="sum"), len(batch[1])
"""


@pytest.fixture
def passes(project, train):
    """For each call of the loss: whether it ran on the GPU, and whether cuDNN searched."""

    def run(*overrides, env=None):
        project.write(textwrap.dedent(WATCH), "own.py")
        project.write({"model": "mlp", "data": "digits", "loss": "own.py:loss", "batch": 8, "stop": 24, "workers": 1})
        train("run", *overrides, env=env)
        assert summary(project / "run")["steps"] == 24
        return [json.loads(line) for line in (project / "passes.jsonl").read_text().splitlines()]

    return run


def test_without_nvml_the_workers_still_get_the_gpu_and_cudnn_searches(passes):
    assert passes(env={"STAND_IN_WITHOUT_NVML": "1"})[-24:] == [[True, True]] * 24


def test_the_search_ends_when_batches_keep_changing(project, passes):
    project.write("\n".join(map(str, range(8, 32))), "ramp.csv")
    searches = [searched for _, searched in passes("batch={trace: ramp.csv}")]
    assert searches[0] and not any(searches[-8:])


@pytest.mark.parametrize(("own_setting", "exact"), [(False, False), (True, True)])
def test_there_is_no_search_against_the_users_setting_or_in_exact_mode(passes, own_setting, exact):
    assert passes(f"exact={exact}", env={"OWN_SETTING": str(own_setting)})[-24:] == [[True, False]] * 24


def test_launch_finds_the_gpus_after_its_script_has_started_the_driver(stand_in, python):
    script = "import torch, vbtrain; torch.cuda.device_count(); print(vbtrain.launch(torch.distributed.get_world_size))"
    assert python("-c", script, env={"STAND_IN_GPUS": "2", "STAND_IN_WITHOUT_NVML": "1"}).split()[-1] == "2"
