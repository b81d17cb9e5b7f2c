"""The families in which most blocks keep a recurrent state, in place of attention."""

from lanewise.engine.models.hybrids.qwen35 import QWEN35, QWEN35_MOE

HYBRIDS = QWEN35, QWEN35_MOE
