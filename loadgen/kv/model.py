"""A Llama-style forward pass over a flat batch of tokens, with attention left to the caller."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional

from gateway.errors import BadInput
from loadgen.kv.manifest import TINY_MODEL

LLAMA_STYLE = ("llama", "mistral", "qwen2", "qwen3")
SMALL_BATCH = 32  # Up to so many rows, a product on a CPU is bound by reading its weights.

# Called with the layer and its queries, keys and values before RoPE, each [tokens, heads, width].
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Rotation:
    """RoPE at given positions, for vectors shaped [..., tokens, heads, width]."""

    cos: Tensor
    signed_sin: Tensor

    def apply(self, vectors: Tensor) -> Tensor:
        return torch.addcmul(vectors * self.cos, vectors.roll(vectors.shape[-1] // 2, -1), self.signed_sin)

    def inverse(self) -> "Rotation":
        # Some long-context variants of RoPE scale as well as rotate.
        gain = self.cos.square() + self.signed_sin.square()
        return Rotation(self.cos / gain, -self.signed_sin / gain)


def _from_half_weights(weight: Tensor, bias: Tensor | None) -> Transform | None:
    """The same float32 product from weights held in 16 bits, or None if they need more.

    Most checkpoints have only 16 bits to begin with, and a small batch spends its time reading weights.
    """
    if torch.backends.quantized.engine not in ("x86", "fbgemm"):
        return None
    # A power of two moves the weights to the top of float16's range, where the small ones keep their bits.
    scale = 2.0 ** (15 - math.frexp(float(weight.abs().max()))[1])
    scaled = weight * scale
    # Only a weight under 2**-28 of the largest may be rounded, which no float32 sum would notice.
    if not (scaled.half() - scaled).abs().max() <= 2**-25:
        return None
    try:
        packed = torch.ops.quantized.linear_prepack_fp16(scaled, None if bias is None else bias * scale)
    except (AttributeError, RuntimeError):  # Not every build of PyTorch has it.
        return None
    return lambda rows: torch.ops.quantized.linear_dynamic_fp16(rows, packed).mul_(1 / scale)


def _fuse(*parts: Any) -> Transform:
    """Several linear layers over one input, as one product."""
    weight = torch.cat([part.weight.detach() for part in parts])
    bias = None if parts[0].bias is None else torch.cat([part.bias.detach() for part in parts])
    if weight.is_cpu and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():  # type: ignore[no-untyped-call, unused-ignore]
        # Packing once, not in every call, halves the time of a small batch.
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, 16)
        from_half = _from_half_weights(weight, bias)

        def product(rows: Tensor) -> Tensor:
            if from_half and len(rows) <= SMALL_BATCH:
                return from_half(rows)
            output: Tensor = torch.ops.mkldnn._linear_pointwise(rows, packed, bias, "none", [], "")
            return output

        return product
    return lambda rows: functional.linear(rows, weight, bias)


def _norm(source: Any) -> Transform:
    """The same RMS norm, which PyTorch runs on a GPU as one kernel."""
    weight, epsilon = source.weight, source.variance_epsilon
    return lambda rows: functional.rms_norm(rows, weight.shape, weight, epsilon)


class _Layer:
    def __init__(self, source: Any) -> None:
        attention, mlp = source.self_attn, source.mlp
        self.attention_norm = _norm(source.input_layernorm)
        self.qkv = _fuse(attention.q_proj, attention.k_proj, attention.v_proj)
        self.query_norm: Transform | None = getattr(attention, "q_norm", None)
        self.key_norm: Transform | None = getattr(attention, "k_norm", None)
        self.output = _fuse(attention.o_proj)
        self.mlp_norm = _norm(source.post_attention_layernorm)
        self.gate_and_up = _fuse(mlp.gate_proj, mlp.up_proj)
        self.down = _fuse(mlp.down_proj)


class Model:
    def __init__(self, source: Any, encode: Callable[[str], list[int]], revision: str | None = None) -> None:
        config = source.config
        self.encode = encode
        self.revision = revision
        self.device: torch.device = source.device
        self.dtype: torch.dtype = source.dtype
        self.layers: int = config.num_hidden_layers
        self.query_heads: int = config.num_attention_heads
        self.kv_heads: int = config.num_key_value_heads
        self.width: int = source.model.layers[0].self_attn.head_dim
        self.max_positions: int = min(
            config.max_position_embeddings,
            getattr(config, "sliding_window", None) or config.max_position_embeddings,
        )
        self._embed = source.model.embed_tokens
        self._rotary = source.model.rotary_emb
        self._layers = [_Layer(layer) for layer in source.model.layers]
        self._norm = _norm(source.model.norm)
        self._head = _fuse(source.lm_head)

    @property
    def token_bytes(self) -> int:
        return 2 * self.layers * self.kv_heads * self.width * self.dtype.itemsize

    def rotation(self, positions: Any) -> Rotation:
        places = torch.as_tensor(positions).to(self.device, non_blocking=True)
        cos, sin = self._rotary(self._embed.weight, places[None])
        first, second = sin[0, :, None].chunk(2, -1)
        return Rotation(cos[0, :, None], torch.cat([-first, second], -1))

    def by_group(self, vectors: Tensor) -> Tensor:
        """[tokens, heads, width] as [KV heads, the heads that share one, tokens, width]"""
        return torch.unflatten(vectors.transpose(0, 1), 0, (self.kv_heads, -1))

    def forward(self, tokens: list[int], attend: Attend) -> Tensor:
        hidden: Tensor = self._embed(torch.tensor(tokens, device=self.device))
        heads = [self.query_heads, self.kv_heads, self.kv_heads]
        for index, layer in enumerate(self._layers):
            projected = layer.qkv(layer.attention_norm(hidden)).view(len(tokens), -1, self.width)
            queries, keys, values = projected.split_with_sizes(heads, 1)
            if layer.query_norm and layer.key_norm:
                queries, keys = layer.query_norm(queries), layer.key_norm(keys)
            hidden = hidden + layer.output(attend(index, queries, keys, values).reshape(len(tokens), -1))
            gate, up = layer.gate_and_up(layer.mlp_norm(hidden)).chunk(2, -1)
            hidden = hidden + layer.down(functional.silu(gate) * up)
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(self._norm(hidden)).float()


def tiny_llama(seed: int = 0) -> Any:
    """Random weights over bytes: it exercises the code and says nothing about quality."""
    library: Any = transformers
    torch.manual_seed(seed)
    config = library.LlamaConfig(
        vocab_size=256,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=8192,
        initializer_range=0.2,
    )
    return library.LlamaForCausalLM(config)


def load_model(name: str, revision: str | None = None, device: str = "cpu", dtype: str = "float32") -> Model:
    if device == "cuda" and not torch.cuda.is_available():
        raise BadInput("--device cuda: PyTorch sees no CUDA device")
    if name == TINY_MODEL:
        source, encode = tiny_llama().to(getattr(torch, dtype)), lambda text: list(text.encode())
    else:
        source, encode, revision = _load_pretrained(name, revision, dtype)
    return Model(source.to(device).eval().requires_grad_(False), encode, revision)


def _load_pretrained(
    name: str, revision: str | None, dtype: str
) -> tuple[Any, Callable[[str], list[int]], str | None]:
    library: Any = transformers
    try:
        if not Path(name).is_dir():
            # The snapshot's folder is named for the commit, which pins weights and tokenizer together.
            revision = Path(library.utils.cached_file(name, "config.json", revision=revision)).parent.name
        config = library.AutoConfig.from_pretrained(name, revision=revision)
        if config.model_type not in LLAMA_STYLE:
            raise BadInput(f"{name}: a {config.model_type} model is not one of {', '.join(LLAMA_STYLE)}")
        tokenizer = library.AutoTokenizer.from_pretrained(name, revision=revision)
        source = library.AutoModelForCausalLM.from_pretrained(name, revision=revision, dtype=dtype)
    except (OSError, ValueError) as error:
        raise BadInput(f"{name}: cannot load the model: {error}") from error
    return source, lambda text: tokenizer.encode(text, add_special_tokens=False, verbose=False), revision
