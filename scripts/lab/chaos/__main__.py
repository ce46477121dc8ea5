"""Strike exact runs with faults at seeded random moments, and check that they end in the unbroken run's hash."""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

from lab.chaos import churn_diloco, churn_nodes, churn_swarm, combine_features, replace_nodes, strike_launch
from lab.processes import LANGUAGE_MODULES, PRELOADED, context


def _swarm(transport: str, mid_round: bool):
    def run(folder: Path, faults: int, seed: int) -> Counter:
        times = churn_swarm(folder, faults, seed, transport, mid_round, every_kind=not mid_round)
        return Counter({f"{kind} (training again within {max(each):.1f} s)": len(each) for kind, each in times.items()})

    return run


# With the number of faults of each.
SCENARIOS = {
    "launch": (strike_launch, 220),
    "nodes": (churn_nodes, 1000),
    "swarm": (_swarm("gloo", False), 40),
    "p2p": (_swarm("p2p", True), 15),
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument(
        "scenario", nargs="?", choices=["all", *SCENARIOS, "diloco", "features", "bucket"], default="all"
    )
    parser.add_argument("--events", type=int, help="faults in each scenario")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if arguments.scenario == "diloco":
        with tempfile.TemporaryDirectory() as folder:
            found = churn_diloco(Path(folder).resolve(), events := arguments.events or 20, arguments.seed)
        print(f"diloco: equal weights after {events} joins and kills, which lost {found['lost_samples']} samples")
    if arguments.scenario == "features":
        context.set_forkserver_preload([*PRELOADED, *LANGUAGE_MODULES])
        with tempfile.TemporaryDirectory() as folder:
            found = combine_features(Path(folder).resolve(), arguments.events or 100, arguments.seed)
        print(f"features: {found['trained']} combinations kept every promise, and {found['refused']} were refused")
    if arguments.scenario == "bucket":
        for faulty in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                found = replace_nodes(Path(folder).resolve(), arguments.events or 2, arguments.seed, faulty)
            listed = ", ".join(f"{count} x {kind}" for kind, count in sorted(found.items()))
            print(f"bucket: the unbroken run's hash, after {listed}", flush=True)
    for name, (scenario, faults) in SCENARIOS.items():
        if arguments.scenario in ("all", name):
            with tempfile.TemporaryDirectory() as folder:
                found = scenario(Path(folder).resolve(), arguments.events or faults, arguments.seed)
            listed = ", ".join(f"{count} x {kind}" for kind, count in sorted(found.items()))
            print(f"{name}: the unbroken run's hash, and nothing left behind, after {listed}", flush=True)


if __name__ == "__main__":
    main()
