"""The structs, enums and constants that every shader sees. compiler.py generates their declarations."""

from steelyard.backends import step_table
from steelyard.backends.gpu import structs

CONSTANTS = step_table.CONSTANTS | {"MAX_PIECES": structs.MAX_PIECES, "DECODE_SPAN_ROWS": step_table.DECODE_SPAN_ROWS}
ENUMS = (structs.Activation, structs.FloatType)
STRUCTS = (structs.StepView, structs.Vector, structs.Norm, structs.Choice, structs.ExpertTile)
