"""The families in which most blocks keep a recurrent state, in place of attention."""

from lanewise.engine.models.hybrids.granite import GRANITE_HYBRID
from lanewise.engine.models.hybrids.lfm2 import LFM2, LFM2_MOE
from lanewise.engine.models.hybrids.nemotron_h import NEMOTRON_H, NEMOTRON_H_MOE
from lanewise.engine.models.hybrids.qwen35 import QWEN3_NEXT, QWEN35, QWEN35_MOE

HYBRIDS = QWEN35, QWEN35_MOE, QWEN3_NEXT, LFM2, LFM2_MOE, GRANITE_HYBRID, NEMOTRON_H, NEMOTRON_H_MOE
