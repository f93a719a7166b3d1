"""What an algorithm declares its result with."""

from tallgrass.engine.results.arrays import ChunkedArray, Region, in_batches
from tallgrass.engine.results.fields import Result, array, hidden, if_any, result
from tallgrass.engine.results.labels import Application, Counted, Labelled
from tallgrass.engine.results.rows import RowField, input_of, origin_of, per_row, sample_of, some_rows, spread
from tallgrass.store.arrays import ArraySpec
from tallgrass.store.records import Json, plain, record

__all__ = [
    "Application",
    "ArraySpec",
    "ChunkedArray",
    "Counted",
    "Json",
    "Labelled",
    "Region",
    "Result",
    "RowField",
    "array",
    "hidden",
    "if_any",
    "in_batches",
    "input_of",
    "origin_of",
    "per_row",
    "plain",
    "record",
    "result",
    "sample_of",
    "some_rows",
    "spread",
]
