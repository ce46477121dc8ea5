"""The command `show` prints a step's samples."""

import json
import re
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.text import Text

from vbtrain.buckets.pull import pulled
from vbtrain.cli.console import out
from vbtrain.cli.training import Overrides, TrustCode, make_display


def show(
    source: Annotated[
        Path,
        typer.Argument(metavar="CONFIG|RUN", help="A config, a run folder or a checkpoint.", show_default=False),
    ],
    overrides: Overrides = None,
    step: Annotated[
        int, typer.Option(metavar="N", min=1, help="The step to show. Steps count from 1, as in the log.")
    ] = 1,
    as_json: Annotated[bool, typer.Option("--json", help="Print the samples as JSON.")] = False,
    trust_code: TrustCode = False,
) -> None:
    """Print the samples of one step, as the model gets them.

    In text, the tokens that count in the loss are marked. This trains nothing.
    """
    from vbtrain.launcher.result import user_facing_errors
    from vbtrain.run.show import describe_step
    from vbtrain.tasks.lm.marked import printable

    make_display(quiet=True)
    with user_facing_errors(), redirect_stdout(sys.stderr):  # the user's code may print
        samples = describe_step(pulled(source), overrides or [], step, trust_code)
    if as_json:
        valid = json.loads(json.dumps(samples), parse_constant=str)  # JSON has no number for NaN or infinity
        print(json.dumps({"step": step, "samples": valid}))
        return
    legend = " «» enclose what is learnt." if "text" in samples[0] else ""
    out.print(f"Step {step:,} has {len(samples):,} sample(s).{legend}", soft_wrap=True)
    for sample in samples:
        heading = printable(f"position {sample['position']}, index {sample['index']} of {sample['source']}")
        if "text" not in sample:
            out.print(Text.assemble((f"{heading}: ", "bold"), printable(_brief(sample["values"]))), soft_wrap=True)
            continue
        learnt = sum(target >= 0 for target in sample["targets"])
        out.print(Text(f"\n{heading}: {len(sample['input_ids']):,} tokens, {learnt:,} learnt", "bold"), soft_wrap=True)
        text = Text(printable(sample["text"]))
        text.highlight_regex(re.compile("«.*?»", re.DOTALL), "green")
        out.print(text, soft_wrap=True)


def _brief(value: Any) -> str:
    """Return a sample's values on one line."""
    if isinstance(value, dict) and value.keys() == {"dtype", "shape", "min", "mean", "max"}:
        return (
            f"{value['dtype']}{value['shape']} from {value['min']:.4g} to {value['max']:.4g}, mean {value['mean']:.4g}"
        )
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_brief(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + "; ".join(map(_brief, value)) + "]"
    return f"{value:.6g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
