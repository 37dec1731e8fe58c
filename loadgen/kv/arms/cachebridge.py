"""CacheBridge (arXiv 2609.00891): map one model's cache to another's and skip the second prefill.

Departures: the paper maps each head from the same head of a model with as many. Here a target head
reads its best (layer, head) sources, whatever their number. Maps are fitted on every token of a few
texts, not every fourth of 500, with a ridge of 0.001 of each input's variance. `all-heads` is the
paper's baseline: each target layer reads every head of its best source layers, unweighted.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from loadgen.kv.cache import Cache
from loadgen.kv.model import Model, Rotation

SOURCES = 8
RIDGE = 0.001
CUT_POINTS = 32
SELECTION_STRIDE = 4

# For keys and for values, one (source units, matrix, offset) for each target unit: a head or a layer.
Maps = list[list[tuple[Tensor, Tensor, Tensor]]]


@dataclass(frozen=True)
class Recording:
    states: Tensor  # [keys before RoPE and values, lanes, tokens, width]
    importance: Tensor  # [keys and values, lanes, tokens]


def _importance(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """How much an error in each token's key and value would move the output, over a spread of cuts."""
    tokens, width = keys.shape[-2:]
    cuts = torch.tensor(np.geomspace(2, tokens, CUT_POINTS).round().astype(int) - 1, device=keys.device)
    asking = queries[:, :, cuts]
    later = torch.arange(tokens, device=keys.device) > cuts[:, None]
    weights = (asking @ keys.mT * width**-0.5).masked_fill(later, -torch.inf).softmax(-1)
    spread = torch.cdist(weights @ values, values).square() * asking.square().sum(-1, keepdim=True) / width
    per_cut = torch.stack([weights.square() * spread, weights.square()]).sum(2)
    return (per_cut / per_cut.sum(-1, keepdim=True).clamp_min(1e-30)).sum(2)


def record(model: Model, texts: list[list[int]]) -> Recording:
    length = len(texts[0])
    shape = (2, model.layers, model.kv_heads, len(texts), length)
    states = torch.zeros((*shape, model.width), device=model.device)
    importance, rotation = torch.zeros(shape, device=model.device), model.rotation(np.arange(length))
    for number, text in enumerate(texts):

        def attend(layer: int, queries: Tensor, keys: Tensor, values: Tensor, text: int = number) -> Tensor:
            states[:, layer, :, text] = torch.stack([keys, values]).transpose(1, 2)
            grouped = model.by_group(rotation.apply(queries))
            keys, values = model.by_group(rotation.apply(keys)), model.by_group(values)
            importance[:, layer, :, text] = _importance(grouped.float(), keys.float(), values.float())
            output = scaled_dot_product_attention(grouped, keys, values, is_causal=True, enable_gqa=True)
            return output.flatten(0, 1).transpose(0, 1)

        model.forward(text, attend)
    return Recording(states.flatten(3, 4).flatten(1, 2), importance.flatten(3, 4).flatten(1, 2))


def _side_by_side(units: Tensor) -> Tensor:
    """[..., units, tokens, width] as [..., tokens, units * width]"""
    return units.transpose(-3, -2).flatten(-2)


def _grouped(lanes: Tensor, size: int) -> Tensor:
    return _side_by_side(torch.unflatten(lanes, 0, (-1, size)))


def _best_sources(sources: Tensor, targets: Tensor) -> Tensor:
    """For each target, the sources that alone explain most of its variance."""
    sources, targets = (units[:, ::SELECTION_STRIDE] for units in (sources, targets))
    bases = _side_by_side(torch.linalg.qr(sources - sources.mean(1, keepdim=True)).Q)
    explained = torch.stack(
        [(target.T @ bases).square().sum(0) for target in targets - targets.mean(1, True)]
    )
    return torch.unflatten(explained, 1, (len(sources), -1)).sum(-1).topk(min(SOURCES, len(sources))).indices


def _row_weights(importance: Tensor, inputs: int) -> Tensor:
    """Pulled towards even, so that the fit keeps at least two effective rows an input."""
    relative, rows = importance / importance.mean(), len(importance)
    strength = ((rows / min(rows, 2 * inputs) - 1) / relative.var().clamp_min(1e-30)).sqrt().clamp_max(1)
    return 1 + strength * (relative - 1)


def _ridge(inputs: Tensor, outputs: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    shares = weights / weights.sum()
    input_mean, output_mean = shares @ inputs, shares @ outputs
    centred = inputs - input_mean
    weighted = (centred * shares[:, None]).T
    gram = weighted @ centred
    gram += torch.diag(RIDGE * gram.diagonal() + 1e-12)
    matrix = torch.linalg.solve(gram, weighted @ (outputs - output_mean))
    return matrix, output_mean - input_mean @ matrix


def fit(source: Recording, target: Recording, whole_layers: tuple[int, int] | None) -> Maps:
    """Head by head or, given the two models' numbers of heads, layer by layer."""
    source_heads, target_heads = whole_layers or (1, 1)
    maps: Maps = [[], []]
    for kind, fitted in enumerate(maps):
        sources = _grouped(source.states[kind], source_heads)
        targets = _grouped(target.states[kind], target_heads)
        for unit, chosen in enumerate(_best_sources(sources, targets)):
            inputs = _side_by_side(sources[chosen])
            if whole_layers:
                weights = torch.ones_like(inputs[:, 0])
            else:
                weights = _row_weights(target.importance[kind, unit], inputs.shape[1])
            fitted.append((chosen.clone(), *_ridge(inputs, targets[unit], weights)))
    return maps


def _rotate(rotation: Rotation, keys: Tensor) -> Tensor:
    return rotation.apply(keys.transpose(1, 2)).transpose(1, 2)


def transfer(maps: Maps, source: Cache, target: Cache) -> None:
    """Fill the empty target with an estimate of what its own prefill would have put there."""
    columns, model = np.arange(source.length), target.model
    keys, values = source.read(columns)
    mapped = []
    for states, fitted in zip(
        (_rotate(source.model.rotation(columns).inverse(), keys), values), maps, strict=True
    ):
        chosen, matrix, _ = fitted[0]
        units = _grouped(states.flatten(0, 1).float(), len(matrix) // len(chosen) // source.model.width)
        outputs = [
            torch.addmm(offset, _side_by_side(units[chosen]), matrix) for chosen, matrix, offset in fitted
        ]
        by_token = torch.cat(outputs, 1).view(len(columns), model.layers, model.kv_heads, model.width)
        mapped.append(by_token.permute(1, 2, 0, 3).to(model.dtype))
    target.append(len(columns))
    target.write(columns, _rotate(model.rotation(columns), mapped[0]), mapped[1])
