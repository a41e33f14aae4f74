"""Qwen3.5's Gated DeltaNet as llama.cpp keeps it.

There value head j reads key head j % key heads, and in transformers j // group, so the value heads change places.
"""

from collections.abc import Iterator

import numpy as np

from onefit.export.architectures import Config
from onefit.export.stored import Rows, StoredTensor


def delta_net_chunks(config: Config, name: str, stored: StoredTensor) -> Iterator[Rows]:
    """Of a tensor of `linear_attn`, by its GGUF name."""
    heads, dim = config.linear_num_value_heads, config.linear_value_head_dim
    order = np.arange(heads).reshape(config.linear_num_key_heads, -1).T.flatten()
    role, rows = name.split(".")[2], stored.shape[0]
    if role == "ssm_norm":
        yield stored.read(0, rows)
    elif role == "ssm_out":
        for first in range(0, rows, dim):
            yield stored.read(first, dim).reshape(-1, heads, dim)[:, order].reshape(-1, heads * dim)
    elif rows == heads:
        gates = stored.read(0, rows)[order]
        yield -np.exp(gates) if role == "ssm_a" else gates
    else:  # The values come last, after any queries and keys.
        values = rows - heads * dim
        for first in (*range(0, values, dim), *(values + dim * order).tolist()):
            yield stored.read(first, dim)
