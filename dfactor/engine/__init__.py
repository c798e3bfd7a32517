"""Runs pure functions over blocks of rows, a pass at a time. No solver schedules."""

from dfactor.engine.block import Block, CellError
from dfactor.engine.blocks import Blocks
from dfactor.engine.passes import RowState
from dfactor.engine.process_settings import one_blas_thread
from dfactor.engine.run import Run
from dfactor.engine.threads import spread

__all__ = ["Block", "Blocks", "CellError", "RowState", "Run", "one_blas_thread", "spread"]
