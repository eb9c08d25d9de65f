import jax
import numpy as np

from jaxboost.data.dataset import Dataset
from jaxboost.data.shards import hosts_of


def strains_float32(data: Dataset, level: float, size: float) -> bool:
    """Whether a column that the loss sees has a level of so many spreads, or a size outside 1/size to size."""
    samples, weight = [], None if isinstance(data.weight, jax.core.Tracer) else data.weight
    for column in (data.y, data.offset, *(data.extra[name] for name in sorted(data.extra))):
        if isinstance(column, np.ndarray):
            stride = -(-len(column) // 4096)
            sample = column[::stride][slice(None) if weight is None else np.asarray(weight)[::stride] > 0]
            samples.append(np.where(np.isfinite(sample), sample, 0).reshape(len(sample), column[0].size).astype(float))
    hosts = hosts_of(data.mesh)
    hosts.require_same(**{"widths of y, offset and extra": [sample.shape[1] for sample in samples]})
    for parts in zip(*hosts.gather(samples), strict=True):
        if len(sample := np.sort(np.concatenate(parts), 0)):
            low, lower, middle, upper, high = sample[np.arange(5) * (len(sample) - 1) // 4]
            spread, top = np.where(upper > lower, upper - lower, high - low), np.maximum(abs(low), abs(high))
            if np.any((spread > 0) & (abs(middle) > level * spread) | (top > size) | (top > 0) & (top < 1 / size)):
                return True
    return False
