"""Ministral 3: Llama, with queries that grow beyond the context that it was first trained on."""

from dataclasses import replace

import mlx.nn as nn

from ...program.ops import Embedding, QueryGrowth
from .llama import LLAMA


def _embedding(body: nn.Module) -> Embedding:
    rope = body.args.rope_parameters
    growth = QueryGrowth(rope["llama_4_scaling_beta"], rope["original_max_position_embeddings"])
    return Embedding(table=body.embed_tokens, query_growth=growth)


MINISTRAL3 = replace(LLAMA, embedding=_embedding)
