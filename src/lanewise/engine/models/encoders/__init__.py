"""The families that read a whole text at once, to embed or to rank it."""

from lanewise.engine.models.architecture import Architecture
from lanewise.engine.models.encoders.bert import BERT
from lanewise.engine.models.encoders.embedding_gemma import EMBEDDING_GEMMA
from lanewise.engine.models.encoders.nomic_bert import NOMIC_BERT

ENCODERS: tuple[Architecture, ...] = BERT, NOMIC_BERT, EMBEDDING_GEMMA
