"""Long sweeps, of which CI has time for only some cases."""

import pytest


def sweep(cases, in_ci):
    """Return parameters for all `cases`, with the marker `exhaustive` on those that are not `in_ci`."""
    return [case if case in in_ci else pytest.param(case, marks=pytest.mark.exhaustive) for case in cases]
