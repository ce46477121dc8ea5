"""Joins and kills among DiLoCo's peers. The result depends on who was there, so the survivors must only agree."""

import random
import time
from pathlib import Path

import yaml

from lab import workload
from lab.chaos.checks import check, leaves_nothing
from lab.chaos.swarm import Swarm
from lab.processes import last_step, summary, wait_until


@leaves_nothing
def churn_diloco(folder: Path, events: int, seed: int) -> dict:
    """Returns a survivor's summary."""
    chance = random.Random(seed)
    settings = {"exact": False, "sync": {"diloco": {"every": 7, "after": 3, "bits": 4, "fragments": 2}}}
    (folder / "config.yaml").write_text(yaml.safe_dump(workload.config(200 + 40 * events) | settings))
    (folder / "slow").write_text("0.04")

    with Swarm(folder) as swarm:

        def join() -> None:
            swarm.advance([swarm.add(env={"SLOWER": str(chance.choice([1, 2, 4]))})], 3)

        for _ in range(3):
            join()
        for event in range(events):
            time.sleep(0.5 * chance.random())
            if event % 2:
                join()
                continue
            oldest = next(iter(swarm.peers))
            wait_until(lambda oldest=oldest: last_step(oldest) % 7 in (5, 6), "the middle of a round", pause=0.005)
            swarm.peers.pop(oldest).kill()
            swarm.advance(list(swarm.peers), 8)
        check(len(swarm.finish()) == 1, "the survivors ended with different weights")
    return summary(next(iter(swarm.peers)))
