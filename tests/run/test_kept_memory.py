"""A worker outlives its groups, and must not keep copies of the model that it no longer needs."""

import gc
import json
import weakref

from lab.processes import on_ranks, wait_until
from tests.support import oracle
from vbtrain import Engine

OWN = """
import gc, json, os, pathlib, time, torch, vbtrain

def model():
    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 1001), torch.nn.Linear(1001, 10))

class Census(vbtrain.Callback):
    '''After a group's third step, this lists the bytes of each storage that a plain tensor keeps alive.'''

    def on_start(self, trainer):
        self.steps = 0

    def on_step_end(self, trainer, report):
        self.steps += 1
        time.sleep(0.02)
        if self.steps == 3:
            gc.collect()
            plain = (torch.Tensor, torch.nn.Parameter)
            storages = [each.untyped_storage() for each in gc.get_objects() if type(each) in plain]
            sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
            with pathlib.Path(f"census-{os.getpid()}").open("a") as file:
                file.write(json.dumps(list(sizes.values())) + "\\n")
"""
CONFIG = {"model": {"name": "own.py:model"}, "data": "digits", "batch": 8, "workers": 2, "callbacks": ["own.py:Census"]}
LARGEST_WEIGHT = 64 * 1001 * 4


def censuses(path):
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def test_a_sharded_model_leaves_no_whole_weight_behind(project):
    project.write(OWN, "own.py")
    project.write(CONFIG | {"stop": 3})
    project.run("run", "model.shards=2")
    found = [censuses(path)[0] for path in project.path.glob("census-*")]
    assert len(found) == 2
    for sizes in found:
        assert 64 * 501 * 4 in sizes  # a shard of it
        assert LARGEST_WEIGHT not in sizes


def test_a_survivor_drops_its_copy_of_the_state_once_it_trains_again(project):
    project.write(OWN, "own.py")
    project.write(CONFIG | {"stop": 10**6, "optimizer": {"name": "adamw", "shards": 1}})
    launcher = project.start("run", "config.yaml", "output=run")
    wait_until(lambda: sum(len(censuses(path)) for path in project.path.glob("census-*")) == 2, "the first group")
    survivor, victim = launcher.workers()
    victim.kill()
    path = project / f"census-{survivor.pid}"
    wait_until(lambda: len(censuses(path)) == 2, "the second group")
    launcher.kill()
    before, after = map(sum, censuses(path))
    assert after < before + LARGEST_WEIGHT


def sharded_model_is_freed(group):
    model = oracle.network()
    with Engine(model, oracle.sgd(model), [8, 8], model_shards=2, group=group) as engine:
        oracle.train(engine, model, oracle.dataset())
    references = [weakref.ref(parameter) for parameter in model.parameters()]
    del model, engine
    gc.collect()
    return [reference() for reference in references] == [None] * len(references)


def test_a_closed_engine_lets_go_of_its_sharded_model():
    assert on_ranks(sharded_model_is_freed, 2) == [True, True]
