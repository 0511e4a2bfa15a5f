"""What trainers read of a reply, and a tiny mixture of experts to read it from."""

import base64
import io

import numpy as np

from harness import tiny

EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 24}


def save_mixture(folder, **settings):
    """Three layers, of which the first is dense."""
    sizes = {"hidden_size": 64, "intermediate_size": 32, "head_dim": 32}
    return tiny.save_model(folder, "Glm4Moe", **sizes, **{**EXPERTS, **settings})


def experts_of(reply):
    """[positions, layers, experts per token], from a gRPC reply."""
    routed = reply.routed_experts
    return np.array(routed.ids, int).reshape(-1, routed.layers, routed.experts_per_token)


def decode_experts(choice):
    """Likewise from an HTTP choice."""
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
