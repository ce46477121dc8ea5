"""Every number of every row, for TensorBoard. Only the first worker has this callback."""

import logging
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vbtrain.trainer.callback import BuiltinCallback

if TYPE_CHECKING:
    from vbtrain.trainer.trainer import Trainer

log = logging.getLogger(__name__)


class TensorBoard(BuiltinCallback):
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None

    def on_start(self, trainer: "Trainer") -> None:
        from torch.utils.tensorboard import SummaryWriter

        with self._forgiving():
            self._writer = SummaryWriter(str(self._folder), purge_step=trainer.engine.step + 1)

    @contextmanager
    def _forgiving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._writer = None
            log.warning(f"TensorBoard's log cannot be written ({error}). Training goes on without it.")

    def on_log(self, trainer: "Trainer", row: dict[str, Any]) -> None:
        with self._forgiving():
            for name, value in row.items() if self._writer else ():
                if name != "step" and isinstance(value, int | float) and math.isfinite(value):
                    self._writer.add_scalar(f"{row['kind']}/{name}", value, row["step"])

    def close(self) -> None:
        with self._forgiving():
            if self._writer:
                self._writer.close()
