"""Run each case under a released commit and under the working tree, and compare what they write."""

import argparse
import sys
import tempfile
from pathlib import Path

from lab.release.cases import CASES, RELEASES
from lab.release.compare import compare


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/compare-release", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: all of {', '.join(CASES)}")
    parser.add_argument("--commit", action="append", help=f"default: {', '.join(RELEASES)}")
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - set(CASES):
        parser.error(f"unknown case {min(unknown)}; choose from {', '.join(CASES)}")
    failed = False
    for commit in arguments.commit or RELEASES:
        with tempfile.TemporaryDirectory() as folder:
            for case, sha256, problems in compare(commit, arguments.cases or list(CASES), Path(folder).resolve()):
                print(f"{commit}  {case:<18}{sha256[:16]}  {'; '.join(problems) or 'the same'}", flush=True)
                failed |= bool(problems)
    sys.exit(failed)


if __name__ == "__main__":
    main()
