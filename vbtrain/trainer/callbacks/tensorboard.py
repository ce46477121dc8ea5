"""Every number of every row, for TensorBoard. Only the first worker has this callback."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vbtrain.trainer.callback import BuiltinCallback

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer


class TensorBoard(BuiltinCallback):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None

    def on_start(self, trainer: "Trainer") -> None:
        from torch.utils.tensorboard import SummaryWriter

        self._writer = SummaryWriter(str(self._folder), purge_step=trainer.engine.step + 1)

    def on_log(self, trainer: "Trainer", row: dict[str, Any]) -> None:
        for name, value in row.items():
            if name != "step" and isinstance(value, int | float) and math.isfinite(value):
                self._writer.add_scalar(f"{row['kind']}/{name}", value, row["step"])

    def close(self) -> None:
        if self._writer:
            self._writer.close()
